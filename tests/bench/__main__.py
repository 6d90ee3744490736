"""Runs the cases, and prints their tables in Markdown. Progress goes to stderr."""

import argparse
import os
import re
import shlex
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import (
    all_reduce,
    copies,
    encryption,
    exchange,
    limits,
    long_links,
    pytorch,
    sizing,
    tables,
    thin,
    tracing,
)
from bench.session import Session
from harness import ROOT, Network, NoNamespacesError

CASES = {
    case.__name__.replace("_", "-"): case
    for case in (
        exchange.loopback,
        exchange.two_hosts,
        exchange.eight_hosts,
        exchange.scaling,
        exchange.scaling_slow,
        exchange.slow_start,
        exchange.congestion,
        long_links.long_bbr,
        long_links.long_cubic,
        long_links.long_4_hosts,
        long_links.long_joins,
        copies.copies_2_hosts,
        copies.copies_4_hosts,
        copies.copies_apart,
        encryption.encryption,
        encryption.fast_links,
        exchange.sends,
        all_reduce.all_reduce,
        all_reduce.all_reduce_2_hosts,
        all_reduce.all_reduce_8_hosts,
        pytorch.ddp,
        pytorch.ddp_loopback,
        pytorch.local_sgd,
        thin.int8_race,
        thin.int8_accuracy,
        thin.int8_language,
        thin.streaming,
        tables.tables_tcp,
        tables.tables_shared,
        tables.tables_link,
        tables.tables_disk,
        sizing.sizing,
        sizing.sizing_beside,
        sizing.sizing_overlap,
        limits.many_workers,
        limits.ten_models,
        limits.tiny_variables,
        limits.huge_variable,
        limits.stopped_reader,
        limits.steady_memory,
        limits.idle,
        limits.backup_workers,
        limits.checkpoints,
        tracing.tracing,
    )
}
CONTENDERS = [
    "psd",
    "psd-tcp",
    "psd-bf16",
    "psd-int8",
    "psd-shared",
    "floor-tcp",
    "floor-shared",
    "gloo",
    "tensorflow",
    "iperf3",
    "ddp",
    "ddp-tuned",
    "ddp-psd",
    "psd-overlap",
    *tables.CONTENDERS,
    *thin.RACERS,
]


def parse_arguments() -> argparse.Namespace:
    def names(known: Sequence[str]) -> Callable[[str], list[str]]:
        def split(text: str) -> list[str]:
            if not set(text.split(",")) <= set(known):
                raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}")
            return text.split(",")

        return split

    def positive(text: str) -> int:
        if int(text) < 1:
            raise ValueError
        return int(text)

    parser = argparse.ArgumentParser(
        "tests/bench/run.sh",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog="cases:\n" + "\n".join(f"  {name:20}{c.__doc__}" for name, c in CASES.items()),
    )
    add = parser.add_argument
    models = list(exchange.LOOPBACK_STEPS)
    add(
        "cases",
        nargs="*",
        metavar="CASE",
        type=names([*CASES, "all"]),
        help="or all (default loopback)",
    )
    add("--tensorflow", action="store_true", help="install TensorFlow from PyPI, and run it too")
    add("--rounds", type=positive, default=3, metavar="N", help="turns for each (default 3)")
    add("--steps", type=positive, metavar="N", help="timed steps in a run (default: by the case)")
    add("--only", type=names(CONTENDERS), default=[], metavar="LIST", help=", ".join(CONTENDERS))
    add("--models", type=names(models), default=models, metavar="LIST", help=", ".join(models))
    add(
        "--psd-flags",
        type=shlex.split,
        default=[],
        metavar="TEXT",
        help="--psd-flags='--threads 2'",
    )
    add(
        "--beside",
        type=lambda text: Path(text).resolve(),
        metavar="BUILD",
        help="in loopback, also run psd as built there, as from an earlier commit",
    )
    return parser.parse_intermixed_args()


def main() -> None:
    chosen = parse_arguments()
    cases = [name for group in chosen.cases for name in group] or ["loopback"]
    tensorflow = chosen.tensorflow or "tensorflow" in chosen.only
    if tensorflow:
        subprocess.run([ROOT / "deploy/setup.sh", "bench"], check=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the processes are ended

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else os.uname().machine
    print(
        f"{len(os.sched_getaffinity(0))} cores of {processor}, "
        f"Linux {os.uname().release}. Medians of {chosen.rounds} round(s), with their range.\n"
    )
    for name in CASES if "all" in cases else cases:
        print(f"### {name}\n\n{CASES[name].__doc__}\n", flush=True)
        with Network() as network:
            CASES[name](
                Session(
                    network,
                    chosen.rounds,
                    chosen.steps,
                    chosen.only,
                    chosen.models,
                    tensorflow,
                    chosen.psd_flags,
                    chosen.beside,
                )
            )


if __name__ == "__main__":
    try:
        main()
    except NoNamespacesError as error:
        sys.exit(f"bench: {error}; run as root, or allow user namespaces")
    except (AssertionError, TimeoutError) as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
