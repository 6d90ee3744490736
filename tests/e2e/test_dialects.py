"""The command lines of tf_cnn_benchmarks and of Slim, as their users type them."""

import json
import os
import re
import select
import shutil
import signal
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from harness import DEADLINE_S, free_port
from harness.images import encode, photograph
from harness.training import assert_same_bits, small_fashion

SMALL = ("--model=lenet", "--device=cpu", "--batch_size=4", "--num_intra_threads=1")


def heading(process, name):
    return re.search(rf"(?m)^{name}: +(.*)", process.stdout)[1]


def step_lines(process):
    return [line.split("\t") for line in process.stdout.splitlines() if line[0].isdigit()]


def checkpoint_steps(folder):
    return sorted({int(file.name[5:14]) for file in folder.glob("step-*.safetensors")})


def two_classes(folder):
    for number, label in enumerate("abab"):
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / f"{number}.jpg").write_bytes(encode(photograph(90, 80, number), "JPEG"))
    return folder


def children(process):
    return Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()


def test_a_benchmark_has_that_tools_defaults_and_lines(processes):
    line = (
        "--device=cpu --data_format=NHWC -batch_size 8 --num_warmup_batches=2 --num_batches=20 "
        "--display_every=5 --xla=True --noxla --nodistortions --use_fp16 False --all_reduce_spec= "
        "--print_training_accuracy --benchmark_log_dir=results/new"
    )
    run = processes.run("worker", *line.split())
    assert heading(run, "Model").startswith("trivial,")
    assert heading(run, "Optimizer") == (
        "sgd, learning rate 0.005 (constant), weight decay 4e-05 on all but norms"
    )
    assert "Step\tImg/sec\ttotal_loss\ttop_1_accuracy\ttop_5_accuracy\n" in run.stdout
    assert [(int(each[0]), len(each)) for each in step_lines(run)] == [
        (step, 5) for step in (1, 5, 10, 15, 20)
    ]
    assert re.findall("no effect here: (.*)", run.stderr) == [
        "--data_format --xla --all_reduce_spec"
    ]
    results = json.loads((processes.folder / "results/new/worker-0.json").read_text())
    assert (results["steps"], results["timed_steps"], results["precision"]) == (22, 20, "fp32")


@pytest.mark.parametrize(
    ("flags", "optimizer"),
    [
        ("--model=resnet50_v1.5", "sgd, learning rate 0.002 (step:30,60,80,90)"),
        (
            "--model=resnet50 --variable_update=replicated --optimizer=momentum",
            "nesterov, learning rate 0.002 (step:30,60,80,90), momentum 0.9",
        ),
        (
            "--model=resnet20 --data_name=cifar10",
            "sgd, learning rate 0.1 (step:82,123,300:0.1,0.1,0.2)",
        ),
        ("--model=resnet44_v2", "sgd, learning rate 0.1 (step:82,123,300:0.1,0.1,0.2)"),
        ("--model=resnet50_v2", "sgd, learning rate 0.002 (step:30,60,80,90)"),
        ("--model=densenet40_k12", "sgd, learning rate 0.1 (step:150,225,300:0.1,0.1,0.1)"),
        ("--model=densenet121", "sgd, learning rate 0.002 (step:30,60,80,90)"),
        ("--model=mobilenet", "sgd, learning rate 0.005 (constant)"),
    ],
)
def test_the_default_rates_are_those_of_the_model(processes, flags, optimizer):
    small = "--device=cpu --num_gpus=2 --batch_size=2 --num_warmup_batches=0 --num_batches=1"
    run = processes.run("worker", *flags.split(), *small.split(), "--image-size", 32)
    assert heading(run, "Optimizer").startswith(optimizer)


def test_cifar_is_told_by_its_name_or_its_folder(processes, tmp_path):
    short = ("--device=cpu", "--num_warmup_batches=0")
    run = processes.run("worker", *short, "--num_batches=1", "--data_name=cifar10")
    assert heading(run, "Dataset") == "synthetic, 32x32x3, 10 classes"
    two_classes(tmp_path / "cifar-10-batches-py")
    data = ("--data_dir=cifar-10-batches-py", "--num_epochs=1", "--nodistortions")
    run = processes.run("worker", *short, *data)
    assert "32x32x3" in heading(run, "Dataset") and "augmentation none" in heading(run, "Mode")


def test_epochs_exclude_the_warm_up_and_evaluation_is_asked_for(processes, tmp_path):
    data = f"--data_dir={small_fashion(tmp_path / 'data', train=40)}"
    run = processes.run("worker", *SMALL, data, "--num_epochs=1", "--json", "run.json")
    results = json.loads((tmp_path / "run.json").read_text())
    assert (results["steps"], results["timed_steps"]) == (20, 10) and "top-1" not in run.stdout
    every = ("--eval_during_training_every_n_steps=4", "--num_eval_batches=3")
    run = processes.run("worker", *SMALL, data, "--num_batches=10", *every)
    assert re.findall(r"\(step (\d+)\)", run.stdout) == ["14", "18"]
    assert "on 12 images" in run.stdout


def test_all_faults_are_named_at_once(processes):
    line = (
        "--model=nasnet --num_gpu=4 --fp16_vars --optimizer=lars --use_fp16=maybe --num_batches=3 "
        "--num_epochs=2 --variable_update=independent --wire int4 --job_name=ps --task_index=2 "
        "--ps_hosts=a:1,b:1 --piecewise_learning_rate_schedule=0.1;5 --noml_perf --trt_mode="
    )
    faults = processes.run("worker", *line.split(), expect=2).stderr.splitlines()
    causes = [
        "--num_gpu; did you mean --num_gpus?",
        "--fp16_vars has no counterpart",
        "--optimizer 'lars'",
        "--use_fp16 takes no value, or True or False",
        "--wire 'int4'",
        "--model=nasnet has no counterpart",
        "--task_index=2",
        "--variable_update=independent has no counterpart",
        "--piecewise_learning_rate_schedule takes",
        "--num_batches and --num_epochs",
    ]
    assert len(faults) == len(causes)
    for fault, cause in zip(faults, causes, strict=True):
        assert cause in fault


def test_a_slip_in_our_own_line_brings_no_other_defaults(processes):
    run = processes.run("worker", "--steps", 3, "--batch_size", 8, "--mode", "x", expect=2)
    assert "did you mean --batch-size?" in run.stderr and "--mode 'x'" in run.stderr


def test_train_dir_resumes_to_the_same_bits_and_is_evaluated(processes, tmp_path):
    data = f"--data_dir={small_fashion(tmp_path / 'data')}"
    flags = (*SMALL, data, "--optimizer=rmsprop", "--variable_update=replicated", "--deterministic")
    keep = ("--save_model_steps=5", "--max_ckpts_to_keep=3")
    processes.run("worker", *flags, "--train_dir=straight", "--num_batches=20")
    processes.run("worker", *flags, *keep, "--train_dir=runs/a", "--num_batches=10")
    at_20 = load_file(tmp_path / "runs/a/model.safetensors")
    resumed = processes.run("worker", *flags, *keep, "--train_dir=runs/a", "--num_batches=20")
    assert "from the checkpoint of step 20" in resumed.stderr
    assert_same_bits(
        *(load_file(tmp_path / x / "model.safetensors") for x in ("runs/a", "straight"))
    )
    kept = checkpoint_steps(tmp_path / "runs/a")  # one is left out if the disk is still busy
    assert len(kept) == 3 and {20, 30} < set(kept)

    processes.run("psctl", "export", "old", "--from", "runs/a", "--step", 20)
    assert_same_bits(load_file(tmp_path / "old"), at_20)
    gone = processes.run("psctl", "export", "old", "--from", "runs/a", "--step", 4, expect=1)
    assert "none is of step 4" in gone.stderr

    ours = processes.run(
        "worker", "--eval", "--init-from=straight", "--precision=fp32", "--data", tmp_path / "data"
    )
    theirs = processes.run("worker", *SMALL, data, "--train_dir=runs/a", "--eval=True")
    assert theirs.stdout.splitlines()[-3:] == ours.stdout.splitlines()[-3:]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_the_workers_own_psd_ends_with_it_and_loses_nothing(processes, tmp_path, number):
    flags = (*SMALL, "--train_dir=out", "--num_batches=1000000", "--num_warmup_batches=0")
    first = processes.start("worker", *flags)
    first.wait_for(r"^10\t")
    shard = os.pidfd_open(int(children(first)[0]))
    if number == signal.SIGTERM:  # a scheduler signals every process, and a terminal a group
        signal.pidfd_send_signal(shard, number)
    os.killpg(first.pid, number)
    first.wait(-number if number == signal.SIGKILL else 0)
    assert select.select([shard], [], [], DEADLINE_S)[0]
    os.close(shard)
    assert (tmp_path / "out/model.safetensors").exists() == (number != signal.SIGKILL)
    second = processes.start("worker", *flags)
    second.wait_for(r"^1\t")
    assert int(re.findall(r"checkpoint of step (\d+)", second.stderr)[0]) >= 9
    os.kill(int(children(second)[0]), signal.SIGKILL)
    assert "this worker's psd ended with signal 9" in second.wait(1).stderr


def cluster(shards=True):
    lists = [",".join(f"127.0.0.1:{free_port()}" for _ in range(2)) for _ in range(2)]
    return (f"--worker_hosts={lists[0]}", *([f"--ps_hosts={lists[1]}"] if shards else []))


def start_pair(processes, job, *flags):
    return [
        processes.start("worker", f"--job_name={job}", f"--task_index={index}", *flags)
        for index in range(2)
    ]


@pytest.mark.parametrize(
    ("flag", "steps", "rate"),
    [
        ("--variable_update=distributed_replicated", 15, 0.01),
        ("--cross_replica_sync=false", 30, 0.005),
    ],
)
def test_two_hosts_run_from_their_four_lines(processes, flag, steps, rate):
    hosts = cluster()
    shards = start_pair(processes, "ps", *hosts, "--local_parameter_device=cpu")
    flags = (
        *hosts,
        *SMALL,
        "--local_parameter_device=gpu",
        "--num_gpus=2",
        "--num_batches=5",
        flag,
    )
    for worker in start_pair(processes, "worker", *flags):
        worker.wait()
        assert f"training, {steps} steps" in heading(worker, "Mode")
        assert f"learning rate {rate} " in heading(worker, "Optimizer")
        assert "2 shards" in heading(worker, "Variable update")
        assert heading(worker, "Sync").endswith("2 workers")
    for shard in shards:
        shard.stop()


def test_a_model_is_not_replaced_by_shards_that_cannot_resume(processes, tmp_path):
    hosts = cluster()
    start_pair(processes, "ps", *hosts)
    flags = (*hosts, *SMALL, "--num_batches=2", "--train_dir=out")
    for worker in start_pair(processes, "worker", *flags):
        worker.wait()
    before = (tmp_path / "out/model.safetensors").stat().st_ino
    for worker in start_pair(processes, "worker", *flags):
        assert "give --train_dir to the ps commands too" in worker.wait(1).stderr
    assert (tmp_path / "out/model.safetensors").stat().st_ino == before


def test_all_reduce_needs_no_ps_lines(processes, tmp_path):
    flags = (*cluster(shards=False), *SMALL, "--variable_update=distributed_all_reduce")
    flags += ("--all_reduce_spec=xring", "--controller_host=x:1", "--train_dir=out")
    assert "no controller" in processes.run("worker", "--job_name=controller", *flags).stderr
    for batches in (5, 10):
        for worker in start_pair(processes, "worker", *flags, f"--num_batches={batches}"):
            assert heading(worker.wait(), "Variable update").startswith("distributed_all_reduce, 2")
            assert "That is the whole job, 2 workers: 40 images" in worker.stdout
    assert checkpoint_steps(tmp_path / "out") == [15, 20]


def test_slim_trains_fine_tunes_and_evaluates(processes, tmp_path):
    for name, classes in (("things", "abc"), ("flowers", "xy")):
        for split, count in (("train", 3), ("validation", 2)):
            for number, label in enumerate(classes * count):
                (folder := tmp_path / name / split / label).mkdir(parents=True, exist_ok=True)
                (folder / f"{number}.jpg").write_bytes(encode(photograph(90, 80, number), "JPEG"))
    model = ("--model_name=inception_v3", "--batch_size=2", "--dataset_name=flowers")
    short = (*model, "--train_image_size=75", "--max_number_of_steps=2", "--clone_on_cpu=True")
    processes.run(
        "worker", *short, "--train_dir=first", "--dataset_dir=things", "--learning_rate=1e-6"
    )
    head = "InceptionV3/Logits,InceptionV3/AuxLogits"
    tune = (
        "--dataset_dir=flowers",
        "--checkpoint_path=first",
        f"--checkpoint_exclude_scopes={head}",
    )
    scopes = f"--trainable_scopes={head},InceptionV3/Mixed_7c/branch1x1"
    processes.run("worker", *short, *tune, scopes, "--train_dir=second")
    first, second = (load_file(tmp_path / x / "model.safetensors") for x in ("first", "second"))
    moved = {
        name.rpartition(".")[0]
        for name, value in first.items()
        if "running" not in name and value.tobytes() != second[name].tobytes()
    }
    assert moved == {"fc", "Mixed_7c.branch1x1.conv", "Mixed_7c.branch1x1.bn"}

    check = (*model, "--checkpoint_path=second", "--dataset_dir=flowers", "--alsologtostderr")
    for split, images in (("validation", 4), ("train", 6)):
        run = processes.run("worker", *check, f"--dataset_split_name={split}", "--eval_dir=scores")
        assert f"on {images} images" in run.stdout
    assert len(list(tmp_path.glob("scores/events.out.tfevents.*"))) == 2


@pytest.mark.parametrize(
    ("model", "size", "scopes", "layers"),
    [
        ("inception_v4", 75, "InceptionV4/Logits,InceptionV4/AuxLogits", ["last_linear."]),
        ("inception_v3", 75, "Mixed_7c,fc,global_step", ["Mixed_7c.", "fc."]),
        ("mobilenet_v2", 32, "MobilenetV2/Logits,MobilenetV2/Predictions", ["classifier.1."]),
        ("densenet121", 32, "densenet121/logits", ["classifier."]),
        ("densenet40_k12", 8, "densenet/Logits", ["fc."]),
        ("resnet20_v2", 8, "resnet20_v2/logits", ["fc."]),
        ("trivial", 8, "trivial/Logits", ["fc3."]),
        ("alexnet_v2", 64, "alexnet_v2/fc7,alexnet_v2/fc8", ["classifier.4.", "classifier.6."]),
        ("lenet", 8, "LeNet/fc3", ["fc1."]),
        ("lenet", 8, "LeNet", ["conv1.", "conv2.", "fc1.", "fc2."]),
        (
            "resnet_v1_50",
            32,
            "resnet_v1_50/block4/unit_3,resnet_v1_50/block1",
            ["layer4.2.", "layer1."],
        ),
        (
            "resnet_v2_50",
            32,
            "resnet_v2_50/logits,resnet_v2_50/postnorm,resnet_v2_50/block1,resnet_v2_50/block4/unit_1",
            ["head.fc.", "norm.", "stages.0.", "stages.3.blocks.0."],
        ),
    ],
)
def test_slims_scopes_name_our_layers(processes, tmp_path, model, size, scopes, layers):
    line = (
        f"--model_name={model} --train_image_size={size} "
        f"--dataset_dir={two_classes(tmp_path / 'd')} "
        "--batch_size=4 --max_number_of_steps=1 --clone_on_cpu --optimizer=sgd --weight_decay=0.1 "
        f"--threads 1 --trainable_scopes={scopes}"
    ).split()
    for rate in 0, 1:
        processes.run("worker", *line, f"--learning_rate={rate}", f"--train_dir={rate}")
    first, second = (load_file(tmp_path / rate / "model.safetensors") for rate in "01")
    weights = {name for name in first if first[name].ndim > 1 or name == "norm.weight"}
    moved = {name for name in weights if first[name].tobytes() != second[name].tobytes()}
    assert moved == {name for name in weights if name.startswith(tuple(layers))}
    for rate in "01":
        shutil.rmtree(tmp_path / rate)


def test_slims_refusals_name_their_cause(processes, tmp_path):
    data = f"--dataset_dir={small_fashion(tmp_path / 'data')}"
    line = "--optimizer=ftrl --moving_average_decay=0.999 --worker_replicas=2 --quantize_delay=-1"
    faults = processes.run("worker", data, "--train_dir=out", *line.split(), expect=2).stderr
    assert re.findall(r"(?m)^worker: (--\w+)", faults) == [
        "--moving_average_decay",
        "--worker_replicas",
        "--optimizer",
    ]
    (tmp_path / "inception_v3.ckpt").write_bytes(bytes(100))
    run = processes.run("worker", data, "--checkpoint_path=inception_v3.ckpt", expect=1)
    assert "is another framework's checkpoint" in run.stderr
    assert (
        "has no model.safetensors"
        in processes.run("worker", data, "--checkpoint_path=data", expect=1).stderr
    )
