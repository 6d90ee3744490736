"""Deals faults to real processes. A run that fails keeps its logs and checkpoints."""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from chaos import costs, counting, hosts, kills, take_overs, training
from harness import NoNamespacesError, Processes


def main() -> None:
    parser = argparse.ArgumentParser(prog="tests/chaos/run.sh", description=__doc__)
    cases = {"training": training, "counting": counting, "costs": costs}
    cases |= {"kills": kills, "hosts": hosts, "take-overs": take_overs}
    summary = " ".join(f"{name}: {module.__doc__}" for name, module in cases.items())
    parser.add_argument("case", choices=cases, help=summary)
    parser.add_argument("--seed", type=int, default=1, help="of a storm's faults (default 1)")
    parser.add_argument(
        "--signals", type=int, default=200, help="its kills and stops (default 200)"
    )
    arguments = parser.parse_args()
    if arguments.signals < 1:
        parser.error("--signals must be 1 or more")
    signal.signal(signal.SIGTERM, signal.default_int_handler)

    folder = Path(tempfile.mkdtemp(prefix="psd-chaos-"))
    try:
        with Processes(folder) as processes:
            if arguments.case in ("training", "counting", "kills"):
                cases[arguments.case].run(processes, arguments.seed, arguments.signals)
            else:
                cases[arguments.case].run(processes)
    except (AssertionError, TimeoutError, NoNamespacesError, KeyboardInterrupt) as error:
        sys.exit(f"failed: {str(error) or type(error).__name__}\nthe logs are in {folder}")
    shutil.rmtree(folder)
    print("passed")


main()
