"""A worker with a tiny model. It says how long it took to join, and after SIGUSR1 to join again."""

import signal
import sys
import time

import libworker


def main() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    optimizer = libworker.SGD(lr=1, momentum=float(sys.argv[2]))
    with libworker.Worker(sys.argv[1], optimizer=optimizer, workers=int(sys.argv[3])) as worker:
        for number in range(4):
            worker.declare(f"v{number}", shape=[16])
        print("ready", flush=True)
        signal.sigwait({signal.SIGUSR1})
        start = time.monotonic()
        worker.join()
        print("joined", time.monotonic() - start, flush=True)
        worker.next_step()
        print("in a step", flush=True)
        signal.sigwait({signal.SIGUSR1})
        start = time.monotonic()
        worker.next_step()
        print("recovered", time.monotonic() - start, flush=True)
        while worker.next_step():  # or the others would get no token
            pass


if __name__ == "__main__":
    main()
