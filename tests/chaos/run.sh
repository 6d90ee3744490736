#!/usr/bin/env bash
# Sets up, builds, and deals faults to real processes. --help lists the cases.
# shellcheck source=tests/common.sh
source "$(dirname "$0")/../common.sh"

deploy/setup.sh test
[[ -f $build/build.ninja ]] || configure "$build" -Dtrainer=enabled
ninja -C "$build" --quiet psd/psd psd/psctl trainer/worker tests/chaos/libfaulty_disk.so >&2
PYTHONPATH=tests:libworker/python exec "$venv/bin/python" -u -m chaos "$@"
