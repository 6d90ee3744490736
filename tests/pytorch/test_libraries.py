"""The examples for DDP, FSDP, Hugging Face's Trainer and Lightning end with Gloo's weights."""

import multiprocessing
import os
import re
import runpy
import sys

import pytest
import torch
from safetensors.torch import load_file

from harness import ROOT, free_port, torch_ranks

EXAMPLES = ROOT / "libworker/examples"


def run_example(rank, words, variables):
    os.environ |= {"LOCAL_WORLD_SIZE": os.environ["WORLD_SIZE"], "GROUP_RANK": "0", **variables}
    if "--wrap" in words:  # as under psrun
        os.environ |= {"PSD_RANK": str(rank), "PSD_WORKERS": os.environ["WORLD_SIZE"]}
        for name in (
            "RANK",
            "LOCAL_RANK",
            "WORLD_SIZE",
            "LOCAL_WORLD_SIZE",
            "MASTER_ADDR",
            "MASTER_PORT",
            "TORCHELASTIC_RUN_ID",
        ):
            del os.environ[name]
    sys.argv = [str(EXAMPLES / words[0]), *words[1:]]
    runpy.run_path(sys.argv[0], run_name="__main__")


def run_each(rank, runs):
    """In forks, since importing the libraries takes longer than the training."""
    for run in runs:
        process = multiprocessing.get_context("fork").Process(target=run_example, args=(rank, *run))
        process.start()
        process.join()
        assert process.exitcode == 0


def run_ways(processes, ranks, words, ways, imports=()):
    """Each way saves under its name. Returns all their output."""
    runs = [
        (
            [
                *map(str, words),
                "--save",
                way,
                *(["--wrap"] if way == "wrapped" else ["--backend", way]),
            ],
            {
                "MASTER_PORT": str(free_port()),
                "TORCHELASTIC_RUN_ID": way,
                **({"PSD_PS": processes.shards(1).servers} if way == "wrapped" else {}),
            },
        )
        for way in ways
    ]
    return (
        torch_ranks.start(
            processes, run_each, ranks, runs, imports=[*torch_ranks.TRAINING, *imports]
        )
        .wait(timeout_s=290)
        .stdout
    )


def assert_alike(ours, gloos):
    torch.testing.assert_close(ours, gloos, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("ranks", "flags"), [(2, []), (3, ["--fsdp"])], ids=["ddp", "fsdp"])
def test_ddp_and_fsdp(processes, tmp_path, ranks, flags):
    output = run_ways(
        processes, ranks, ["ddp.py", *flags], ["gloo", "psd"], ["torch.distributed.fsdp"]
    )
    assert float(re.findall(r"loss (\S+)", output)[-1]) < 0.1
    assert_alike(torch.load(tmp_path / "psd"), torch.load(tmp_path / "gloo"))


def test_lightning(processes, tmp_path):
    output = run_ways(processes, 3, ["lightning_fit.py"], ["gloo", "psd", "wrapped"], ["lightning"])
    assert [float(loss) < 0.1 for loss in re.findall(r"^loss (\S+)", output, re.MULTILINE)] == [
        True
    ] * 3
    for way in ("psd", "wrapped"):
        assert_alike(torch.load(tmp_path / way), torch.load(tmp_path / "gloo"))


def test_the_trainer_of_hugging_face_on_distilgpt2(processes, tmp_path):
    (tmp_path / "text").write_text(
        "A shard adds what the workers send, and tells them the sum. " * 60
    )
    words, imports = (
        ["hf_trainer.py", "text", "--steps", 3],
        ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2"],
    )
    output = run_ways(processes, 2, words, ["gloo", "psd", "wrapped"], imports)
    losses = [float(each) for each in re.findall(r"^\{'loss': '?([\d.]+)", output, re.MULTILINE)]
    assert len(losses) == 12 and max(losses[2], losses[5], losses[-1]) < 0.9 * losses[0]
    assert_alike(*(load_file(tmp_path / way / "model.safetensors") for way in ("psd", "gloo")))
