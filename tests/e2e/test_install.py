"""What `meson install` gives a user."""

import json
import re
import shlex

import pytest

from harness import BUILD, ROOT, Processes

EXAMPLE = ROOT / "libworker/examples/fit.c"
FITTED = "y = 3.000 x -1.000\n"

# The arguments that follow the source file. pkg-config's answer takes the place of each query.
LINKING = {
    "shared": ["--cflags --libs"],
    "static": ["--cflags", "-l:libworker.a", "--static --libs"],
    "all static": ["-static", "--static --cflags --libs"],
}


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


def bare(processes):
    """No variable but the one that keeps a program out of the real home folder."""
    return ("env", "-i", f"HOME={processes.folder}")


def test_programs_run_with_no_environment(processes, prefix):
    for name in ("psd", "psctl", "psrun", "worker"):
        version = processes.run("env", "-i", prefix / "bin" / name, "--version").stdout
        assert re.fullmatch(rf"{name} \d+\.\d+\.\d+\n", version)
        assert str(BUILD) not in processes.run("env", "-i", "ldd", prefix / "bin" / name).stdout
    flags = ("--model", "lenet", "--batch-size", 2, "--steps", 2, "--cpus", 1)
    assert (
        "total images/sec" in processes.run(*bare(processes), prefix / "bin/worker", *flags).stdout
    )


def declared_functions(prefix):
    header = (prefix / "include/libworker.h").read_text()
    return set(re.findall(r"^LW_API .*?(lw_\w+)\(", header, re.MULTILINE))


def link_flags(processes, prefix, linking):
    (package,) = prefix.glob("**/libworker.pc")
    query = ("pkg-config", f"--define-variable=prefix={prefix}", package)
    answers = (
        processes.run(*query, *words.split()).stdout if words.startswith("--") else words
        for words in LINKING[linking]
    )
    return shlex.split(" ".join(answers))


@pytest.mark.parametrize("linking", LINKING)
@pytest.mark.parametrize("compiler", ["cc -xc -std=c11", "c++ -xc++ -std=c++11"])
def test_the_example_builds_with_pkg_config_alone(processes, prefix, compiler, linking):
    assert len(EXAMPLE.read_text().splitlines()) < 100
    strict = ("-Wall", "-Wextra", "-pedantic", "-Werror")
    flags = link_flags(processes, prefix, linking)
    processes.run(*compiler.split(), *strict, EXAMPLE, "-o", "fit", *flags)
    dynamic = processes.run("readelf", "-d", "fit").stdout
    assert ("libworker.so" in dynamic) == (linking == "shared")

    psd = processes.start(
        *bare(processes), prefix / "bin/psd", "--listen", "127.0.0.1:0", "--exit-when-done"
    )
    address = psd.wait_for(r"listening on (\S+:\d+)")[1]
    assert processes.run(*bare(processes), "./fit", address).stdout == FITTED
    psd.wait()


def test_the_archive_keeps_its_inner_names_to_itself(processes, prefix, tmp_path):
    (archive,) = prefix.glob("**/libworker.a")
    table = processes.run("nm", "--defined-only", "--format=posix", archive).stdout
    symbols = re.findall(r"^([a-z]\w*) (\w) ", table, re.MULTILINE)
    assert {name for name, kind in symbols if kind.isupper()} == declared_functions(prefix)

    inner = {name for name, kind in symbols if kind == "t" and re.match("(log|error|net)_", name)}
    assert "error_format" in inner
    traps = (f"void {name}(void) {{ __builtin_trap(); }}\n" for name in inner)
    (tmp_path / "mine.c").write_text("".join(traps))
    processes.run("cc", EXAMPLE, "mine.c", "-o", "fit", *link_flags(processes, prefix, "static"))
    assert processes.run("./fit").stdout == FITTED


def test_every_program_has_its_page_and_completions(prefix):
    places = ["man/man1/{}.1", "bash-completion/completions/{}.bash"]
    places += ["zsh/site-functions/_{}", "fish/vendor_completions.d/{}.fish"]
    for program in (prefix / "bin").iterdir():
        for place in places:
            assert program.name in (prefix / "share" / place.format(program.name)).read_text()
    assert (prefix / "share/man/man3/libworker.3").exists()


def test_the_library_exports_its_header_and_brings_no_baggage(processes, prefix):
    (library,) = prefix.glob("**/libworker.so")
    symbols = processes.run("nm", "-D", "--defined-only", "--format=posix", library).stdout
    exported = {re.split("[ @]", line)[0] for line in symbols.splitlines() if " A " not in line}
    assert exported == declared_functions(prefix)

    dynamic = processes.run("readelf", "-d", library).stdout
    assert "[libworker.so.0]" in dynamic
    assert not re.search(r"NEEDED.*(jemalloc|dnnl|libcu|stdc)", dynamic)


def test_without_the_trainer_the_build_never_asks_for_cuda_or_onednn(processes, tmp_path):
    processes.run("meson", "setup", "build", ROOT, "-Dtrainer=disabled")
    targets = json.loads((tmp_path / "build/meson-info/intro-targets.json").read_text())
    assert {"psd", "psctl", "psrun"} <= {target["name"] for target in targets}
    for name in ("build.ninja", "meson-logs/meson-log.txt"):
        lines = (tmp_path / "build" / name).read_text().replace(str(ROOT), "").splitlines()
        assert not [
            line
            for line in lines
            if re.search("(lib|-l)(dnnl|cuda|cudnn|cublas)|/nvcc|trainer/.*\\.o", line)
        ]
