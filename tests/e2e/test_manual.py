"""The man pages under a linter and a formatter, and completion at the prompts of real shells."""

import re

import pytest

from harness import BUILD, ROOT, program

MANUAL = BUILD / "deploy/manual"
PROGRAMS = ["psd", "psctl", "psrun", "worker"]

# What is typed before Tab, and the line after it.
LINES = {
    "psd --checkpoint-d": "psd --checkpoint-dir",
    "psd --exit-when-done --log-level w": "psd --exit-when-done --log-level warning",
    "psd --log-level=d": "psd --log-level=debug",
    "psd --secret-file sec": "psd --secret-file secret.txt",
    "psd --checkpoint-dir s": "psd --checkpoint-dir saved/",
    "psd --listen sec": "psd --listen sec",
    "psd --listen localhost:1 --time": "psd --listen localhost:1 --timeout",
    "psctl ch": "psctl checkpoint",
    "psctl --ps host0:1,host1:2 sta": "psctl --ps host0:1,host1:2 status",
    "psctl --ps=host0:1 export sec": "psctl --ps=host0:1 export secret.txt",
    "psctl export x --from saved/ sa": "psctl export x --from saved/ saved/",
    "psrun --sha": "psrun --shards",
    "psrun --workers 2 readel": "psrun --workers 2 readelf",
    "psrun --workers 2 ./train sec": "psrun --workers 2 ./train secret.txt",
    "worker --model inception-": "worker --model inception-resnet-v2",
    "worker --variable-update distributed_r": "worker --variable-update distributed_replicated",
    "worker --data=two": "worker --data=two words.bin",
}


def rendered(processes, page):
    text = processes.run("mandoc", "-Tascii", "-Owidth=1000", MANUAL / page).stdout
    return " ".join(re.sub(".\b", "", text).split())


@pytest.fixture
def files(tmp_path):
    (tmp_path / "secret.txt").touch()
    (tmp_path / "two words.bin").touch()
    (tmp_path / "saved").mkdir()


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_page_says_all_that_help_does(processes, name):
    page = rendered(processes, f"{name}.1")
    assert re.search(rf"NAME {name} - [a-z].{{10,100}} SYNOPSIS", page)
    for line in processes.run(program(name), "--help").stdout.splitlines():
        if not re.fullmatch(r"\S.*:", line):
            assert " ".join(line.removeprefix("Usage:").split()) in page


def test_the_page_of_the_library_has_every_function_and_type(processes):
    page = rendered(processes, "libworker.3")
    header = (ROOT / "libworker/libworker.h").read_text()
    for declaration in re.findall(r"^LW_API ([^;]*;)", header, re.MULTILINE):
        assert " ".join(declaration.split()) in page
    for start in re.findall(r"^(?:typedef .*[;{]|enum .*)$", header, re.MULTILINE):
        assert start in page
    assert "lw_destroy(lw_worker *worker); lw_abort(), and frees the worker" in page


def test_the_pages_pass_the_linter(processes):
    pages = [MANUAL / "libworker.3", *(MANUAL / f"{name}.1" for name in PROGRAMS)]
    assert processes.run("mandoc", "-Tlint", "-Wwarning", *pages).stdout == ""


@pytest.mark.usefixtures("files")
@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash --norc -i", 'for file in "$MANUAL"/*.bash; do source "$file"; done'),
        ("zsh -f -i", "fpath+=($MANUAL); bindkey -e; autoload compinit; compinit -u -D"),
    ],
    ids=["bash", "zsh"],
)
def test_tab_completes_at_a_prompt(processes, tmp_path, shell, setup):
    # After Tab, Ctrl-A goes back to make the line the arguments of a command that records it.
    keys = [
        setup,
        'record() { echo "$*" >> lines; }',
        *(f"{x}\t\x01record " for x in LINES),
        "exit",
    ]
    (tmp_path / "keys").write_text("\n".join(keys) + "\n")
    environment = {"MANUAL": str(MANUAL), "HOME": str(tmp_path), "TERM": "xterm"}
    processes.run("sh", "-c", f"script -qec '{shell}' /dev/null < keys", env=environment)
    lines = (tmp_path / "lines").read_text().splitlines()
    assert [x.rstrip("/=") for x in lines] == [x.rstrip("/") for x in LINES.values()]


@pytest.mark.usefixtures("files")
def test_fish_offers_the_same(processes, tmp_path):
    script = "for file in $argv[1]/*.fish; source $file; end; complete -C $argv[2]"
    for typed, completed in LINES.items():
        if "--from" in typed:
            continue  # fish has no flag with several values
        run = processes.run("fish", "-N", "-c", script, MANUAL, typed, env={"HOME": str(tmp_path)})
        offers = [line.partition("\t")[0] for line in run.stdout.splitlines()]
        start, _, word = typed.rpartition(" ")
        expected = [completed.removeprefix(f"{start} ")] if completed != typed else []
        assert [offer for offer in offers if offer.startswith(word)] == expected
