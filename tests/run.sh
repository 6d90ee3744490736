#!/usr/bin/env bash
# Sets up, builds, and runs every test. Arguments go to pytest, and then only pytest runs:
#     tests/run.sh -k checkpoint
# shellcheck source=tests/common.sh
source "$(dirname "$0")/common.sh"

sanitized=$build-sanitized
results=("$build/meson-logs/testlog.json" "$sanitized/meson-logs/testlog.json" "$build/pytest.xml")
status=0

stage() {
    printf '\n== %s (at %d s)\n' "$1" "$SECONDS"
}

deploy/setup.sh test
stage "Building"
configure "$build" -Dtrainer=enabled
ninja -C "$build" -j "$(nproc)"
if (($# > 0)); then
    exec "$venv/bin/pytest" "$@"
fi
rm -f "${results[@]}"

stage "C tests"
meson test -C "$build" --print-errorlogs || status=1

stage "The core suite under AddressSanitizer and UndefinedBehaviorSanitizer"
configure "$sanitized" -Db_sanitize=address,undefined -Doptimization=1 -Dc_args=-g1 \
    -Dcuda=disabled -Djemalloc=disabled
UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
    meson test -C "$sanitized" --suite core --print-errorlogs --timeout-multiplier 3 || status=1

stage "End-to-end and parity tests"
"$venv/bin/pytest" -q --durations=5 --junitxml="$build/pytest.xml" || status=1

stage "Result"
"$venv/bin/python" tests/summarize.py "${results[@]}" || status=1
exit "$status"
