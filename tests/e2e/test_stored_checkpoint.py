"""Every later version must open checkpoint-format-1/, so never write it again.

psd 0.1.0 wrote it on two shards, at the end of train(servers, 3).
"""

import shutil
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

import libworker
from harness import DEADLINE_S

STORED = Path(__file__).with_name("checkpoint-format-1")
WEIGHT = np.arange(4200, dtype=np.float32).reshape(60, 70) / 64  # two chunks


def train(servers, steps):
    """Returns the tokens' steps and first samples, and the final values."""
    adam = libworker.Adam(lr=0.25)
    with libworker.Worker(servers, optimizer=adam, steps=steps, samples=5, timeout=DEADLINE_S) as w:
        w.declare("weight", WEIGHT)
        w.declare("mean", shape=(3,), kind="averaged")
        w.declare("constant", np.float32(7), kind="frozen")
        w.join()
        tokens = []
        for token in w.tokens():
            tokens.append((token.step, token.first_sample))
            w.push(0, 1 - WEIGHT * max(0, token.step - 2))
            w.push(1, np.full(3, token.step, np.float32))
        return tokens, [w.pull(variable) for variable in range(3)]


def test_python_opens_its_files():
    for index, path in enumerate(sorted(STORED.iterdir())):
        with safe_open(path, "np") as file:
            assert set(file.keys()) == {"updates", "values", "state.0", "state.1", "job"}
            expected = {"psd_checkpoint": "1", "step": "3", "position": "15", "shard": str(index)}
            assert expected.items() <= file.metadata().items()
    assert index == 1


def test_it_exports(processes, tmp_path):
    processes.run("psctl", "export", "model", "--from", STORED)
    model = load_file(tmp_path / "model")
    # Under a constant gradient, each step of Adam is as long as its rate.
    np.testing.assert_allclose(model["weight"], WEIGHT - 3 * 0.25, atol=1e-5)
    assert model["mean"].tolist() == [2, 2, 2] and model["constant"] == 7


def test_a_job_goes_on_from_it_as_if_it_had_never_stopped(processes, tmp_path):
    shutil.copytree(STORED, tmp_path / "saved")
    tokens, resumed = train(processes.shards(2, "--checkpoint-dir", "saved").servers, 5)
    assert tokens == [(3, 15), (4, 20)]
    for ours, expected in zip(resumed, train(None, 5)[1], strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_a_job_that_format_1_can_hold_is_still_written_in_it(processes, tmp_path):
    train(processes.shards(2, "--checkpoint-dir", "saved").servers, 3)
    written = sorted((tmp_path / "saved").glob("step-000000003.*"))
    for ours, stored in zip(written, sorted(STORED.iterdir()), strict=True):
        with safe_open(ours, "np") as file:
            assert file.metadata()["psd_checkpoint"] == "1"
        np.testing.assert_equal(load_file(ours), load_file(stored))
