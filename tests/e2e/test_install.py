"""What `meson install` gives a user."""

import json
import re
import shlex

import pytest

from harness import BUILD, ROOT, Processes

CLIENT = """
#include <libworker.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    lw_options options = LW_OPTIONS_INIT;
    lw_token token = LW_TOKEN_INIT;
    options.servers = argc > 1 ? argv[1] : NULL;
    options.steps = 3;
    options.optimizer.learning_rate = 0.5;
    lw_worker *worker = lw_create(&options);
    int64_t shape[] = {1};
    float value = 10, gradient = 2;
    int variable = lw_declare(worker, "w", LW_TRAINED, 1, shape, &value);
    if (lw_join(worker) < 0)
        return fputs(lw_error(worker), stderr), 1;
    while (lw_next_step(worker, &token) == LW_OK)
        lw_push(worker, variable, &gradient);
    lw_pull(worker, variable, &value);
    printf("%g\\n", value);
    lw_finish(worker);
    lw_destroy(worker);
}
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed, and then moved, so nothing can lean on the prefix that the build was told."""
    folder = tmp_path_factory.mktemp("install")
    with Processes(folder) as processes:
        processes.run(
            "meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder / "staged"
        )
    (psd,) = folder.glob("staged/**/bin/psd")
    return psd.parents[1].rename(folder / "prefix")


def test_programs_run_with_no_environment(processes, prefix):
    for name in ("psd", "psctl", "worker"):
        version = processes.run("env", "-i", prefix / "bin" / name, "--version").stdout
        assert re.fullmatch(rf"{name} \d+\.\d+\.\d+\n", version)
        assert str(BUILD) not in processes.run("env", "-i", "ldd", prefix / "bin" / name).stdout
    flags = ("--model", "lenet", "--batch-size", 2, "--steps", 2, "--cpus", 1)
    assert "total images/sec" in processes.run("env", "-i", prefix / "bin/worker", *flags).stdout


@pytest.mark.parametrize("compiler", ["cc -xc -std=c11", "c++ -xc++ -std=c++11"])
def test_a_client_builds_with_pkg_config_alone(processes, prefix, tmp_path, compiler):
    (tmp_path / "client.c").write_text(CLIENT)
    (package,) = prefix.glob("**/libworker.pc")
    query = ("pkg-config", f"--define-variable=prefix={prefix}", "--cflags", "--libs", package)
    flags = shlex.split(processes.run(*query).stdout)
    strict = ("-Wall", "-Wextra", "-pedantic", "-Werror")
    processes.run(*compiler.split(), *strict, "client.c", "-o", "client", *flags)

    psd = processes.start(
        "env", "-i", prefix / "bin/psd", "--listen", "127.0.0.1:0", "--exit-when-done"
    )
    address = psd.wait_for(r"listening on (\S+:\d+)")[1]
    assert processes.run("env", "-i", "./client", address).stdout == "7\n"
    psd.wait()


def test_the_library_exports_its_header_and_brings_no_baggage(processes, prefix):
    (library,) = prefix.glob("**/libworker.so")
    symbols = processes.run("nm", "-D", "--defined-only", "--format=posix", library).stdout
    exported = {re.split("[ @]", line)[0] for line in symbols.splitlines() if " A " not in line}
    header = (prefix / "include/libworker.h").read_text()
    assert exported == set(re.findall(r"^LW_API .*?(lw_\w+)\(", header, re.MULTILINE))

    dynamic = processes.run("readelf", "-d", library).stdout
    assert "[libworker.so.0]" in dynamic
    assert not re.search(r"NEEDED.*(jemalloc|dnnl|libcu|stdc)", dynamic)


def test_without_the_trainer_the_build_never_asks_for_cuda_or_onednn(processes, tmp_path):
    processes.run("meson", "setup", "build", ROOT, "-Dtrainer=disabled")
    targets = json.loads((tmp_path / "build/meson-info/intro-targets.json").read_text())
    assert {"psd", "psctl"} <= {target["name"] for target in targets}
    for name in ("build.ninja", "meson-logs/meson-log.txt"):
        lines = (tmp_path / "build" / name).read_text().replace(str(ROOT), "").splitlines()
        assert not [
            line
            for line in lines
            if re.search("(lib|-l)(dnnl|cuda|cudnn|cublas)|/nvcc|trainer/.*\\.o", line)
        ]
