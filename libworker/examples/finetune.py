"""Fine-tunes a Hugging Face language model on a text file. It needs: pip install transformers

python finetune.py book.txt --save tuned                 # alone, with an embedded shard
python finetune.py book.txt --ps host0:50000,host1:50000 # as one of any number of workers
"""

import argparse
import logging
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, get_linear_schedule_with_warmup

import libworker.torch

CONTEXT = 64


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on a text file.")
    parser.add_argument("text", type=Path, help="the same file for every worker")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--ps", help="the shards (default: PSD_PS, else an embedded one)")
    parser.add_argument("--workers", type=int, default=0, help="wait for this many at the start")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--save", type=Path, help="a folder for the result, which rank 0 writes")
    flags = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("libworker").setLevel(logging.INFO)
    try:
        text = flags.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {flags.text} as UTF-8: {error}")

    tokenizer = AutoTokenizer.from_pretrained(flags.model)
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < CONTEXT:
        parser.error(f"{flags.text} has {len(tokens)} tokens, and needs {CONTEXT} or more")
    passages = tokens.unfold(0, CONTEXT, CONTEXT)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(flags.model).to(device).train()
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.ndim <= 1], "weight_decay": 0},
    ]
    optimizer = libworker.torch.DistributedOptimizer(
        model,
        torch.optim.AdamW(groups, lr=flags.lr),
        servers=flags.ps,
        workers=flags.workers,
        samples=4,
        steps=flags.steps,
        push="step",  # since the loop clips
        overlap=True,
    )
    scheduler = get_linear_schedule_with_warmup(optimizer, flags.steps // 10, flags.steps)

    with optimizer:
        loader = libworker.torch.DataLoader(passages, optimizer)
        while not optimizer.done:
            for batch in loader:
                optimizer.zero_grad()
                loss = model(batch.to(device), labels=batch.to(device)).loss
                loss.backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                print(f"step {optimizer.token.step + 1}: loss {loss.item():.3f}", flush=True)
                optimizer.step()
                scheduler.step()

    if flags.save and optimizer.rank == 0:
        model.save_pretrained(flags.save)
        tokenizer.save_pretrained(flags.save)


if __name__ == "__main__":
    main()
