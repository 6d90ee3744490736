#!/usr/bin/env bash
# Sets up, builds, and runs every test. Arguments go to pytest, and then only pytest runs:
#     tests/run.sh -k checkpoint
# shellcheck source=tests/common.sh
source "$(dirname "$0")/common.sh"

sanitized=$build-address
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
(tests/chaos/build.sh address && tests/chaos/build.sh thread) &
meson test -C "$build" --print-errorlogs || status=1
wait $!

stage "The core suite under AddressSanitizer and UndefinedBehaviorSanitizer"
SHELF_SEEDS=1 UBSAN_OPTIONS=halt_on_error=1:print_stacktrace=1 \
    meson test -C "$sanitized" --suite core --print-errorlogs --timeout-multiplier 3 || status=1

stage "End-to-end and parity tests"
# Most of them wait. They run side by side where each runner can have ports of its own.
runners=0
if unshare --net true 2>/dev/null; then runners=4; fi
"$venv/bin/pytest" -q --numprocesses="$runners" --durations=10 --junitxml="$build/pytest.xml" ||
    status=1

stage "Result"
"$venv/bin/python" tests/summarize.py ${PSD_STRICT_SKIPS:+--strict-skips} "${results[@]}" || status=1
exit "$status"
