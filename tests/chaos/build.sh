#!/usr/bin/env bash
# tests/chaos/build.sh address|thread: builds psd, psctl and two clients with that sanitizer, in
# build-address/ or build-thread/. The first also has UndefinedBehaviorSanitizer.
# shellcheck source=tests/common.sh
source "$(dirname "$0")/../common.sh"

folder=$build-${1:?name a sanitizer: address or thread}
mkdir -p "$folder"
exec 9<"$folder"
flock 9 # tests that run side by side all ask for the build
# With calls in place of inlined checks, the largest functions compile in half the time.
[[ -f $folder/build.ninja ]] || configure "$folder" -Db_sanitize="${1/address/address,undefined}" \
    -Doptimization=1 -Dc_args='-g1 --param=asan-instrumentation-with-call-threshold=1000' \
    -Dcuda=disabled
ninja -C "$folder" --quiet -j "$(nproc)" psd/psd psd/psctl tests/bench/bench_worker \
    tests/chaos/threads tests/chaos/libslow_lanes.so
