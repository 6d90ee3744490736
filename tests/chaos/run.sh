#!/usr/bin/env bash
# Sets up, builds, and deals faults to real processes. --help lists the cases.
# shellcheck source=tests/common.sh
source "$(dirname "$0")/../common.sh"

deploy/setup.sh test
if [[ " $* " == *" races "* ]]; then
    export PSD_BUILD=$build-tsan TSAN_OPTIONS="suppressions='$PWD/tests/chaos/tsan.supp'"
    [[ -f $PSD_BUILD/build.ninja ]] || configure "$PSD_BUILD" -Db_sanitize=thread -Doptimization=1 \
        -Dc_args=-g1 -Dtrainer=disabled -Dcuda=disabled
    targets=(tests/bench/bench_worker tests/chaos/threads tests/chaos/libslow_lanes.so)
else
    [[ -f $build/build.ninja ]] || configure "$build" -Dtrainer=enabled
    targets=(trainer/worker tests/chaos/libfaulty_disk.so)
fi
ninja -C "$PSD_BUILD" --quiet psd/psd psd/psctl "${targets[@]}" >&2
PYTHONPATH=tests:libworker/python exec "$venv/bin/python" -u -m chaos "$@"
