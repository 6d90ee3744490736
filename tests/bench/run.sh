#!/usr/bin/env bash
# Sets up, builds, and runs benchmarks. --help lists them.
# shellcheck source=tests/common.sh
source "$(dirname "$0")/../common.sh"

deploy/setup.sh test
[[ -x $build/tests/bench/floor ]] || configure "$build"
ninja -C "$build" --quiet psd/psd tests/bench/{bench_worker,floor,sends} >&2
if [[ " $* " == *tracing* || " $* " == *" all "* ]]; then
    ninja -C "$build" --quiet trainer/worker tests/trainer/worker/emulated_worker >&2
fi
PYTHONPATH=tests exec "$venv/bin/python" -m bench "$@"
