"""Fine-tunes DistilGPT2 with Hugging Face's Trainer. It needs: pip install transformers accelerate

torchrun --nproc-per-node 2 hf_trainer.py book.txt        # on the back end
psrun --workers 2 python hf_trainer.py book.txt --wrap    # with the wrapper, so a worker may die
"""

import argparse
import os
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

CONTEXT = 32


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tunes a language model on a text file.")
    parser.add_argument("text", type=Path, help="the same file for every worker")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--backend", default="psd", help="or gloo, or nccl")
    parser.add_argument("--wrap", action="store_true", help="use DistributedOptimizer instead")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save", type=Path, default="tuned", help="a folder for the result")
    flags = parser.parse_args()

    text = flags.text.read_text(encoding="utf-8-sig")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(flags.model)(text, verbose=False).input_ids)
    passages = [{"input_ids": each, "labels": each} for each in tokens.unfold(0, CONTEXT, CONTEXT)]
    model = AutoModelForCausalLM.from_pretrained(flags.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6)

    if flags.wrap:
        import libworker.torch

        # Each Trainer takes itself to be alone, so the script deals out the data.
        passages = passages[
            int(os.environ.get("PSD_RANK", "0")) :: int(os.environ.get("PSD_WORKERS", "1"))
        ]
        optimizer = libworker.torch.DistributedOptimizer(model, optimizer, steps=flags.steps)
    else:
        # On a CPU, Trainer's own ddp_backend allows only Gloo. It takes a group that is there.
        torch.distributed.init_process_group(flags.backend)

    arguments = TrainingArguments(
        flags.save,
        max_steps=flags.steps - (optimizer.token.step if flags.wrap else 0),
        per_device_train_batch_size=1,
        lr_scheduler_type="constant",
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        use_cpu=not torch.cuda.is_available(),
    )
    trainer = Trainer(model, arguments, train_dataset=passages, optimizers=(optimizer, None))
    trainer.train()
    if not flags.wrap or optimizer.rank == 0:
        trainer.save_model()
    if flags.wrap:
        optimizer.finish()
    else:
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
