#!/usr/bin/env bash
# tests/fuzz/run.sh TARGET [SECONDS]: runs fuzz_TARGET.c for that long (default 60) under libFuzzer,
# AddressSanitizer and UndefinedBehaviorSanitizer. It needs clang and libclang-rt-dev. The corpus
# starts from seeds/TARGET if there is one, and stays in build-fuzz/ with any input that fails.
# shellcheck source=tests/common.sh
source "$(dirname "$0")/../common.sh"

target=${1:?name a target of tests/fuzz/meson.build}
out=$build-fuzz/targets
CC=clang configure "$out" -Db_sanitize=address,undefined -Db_lundef=false -Doptimization=1 \
    -Dc_args='-fsanitize=fuzzer-no-link -fno-sanitize-recover=all -g1' \
    -Dtrainer=disabled -Djemalloc=disabled
ninja -C "$out" -j "$(nproc)" --quiet "tests/fuzz/fuzz_$target"

folders=("$out/corpus/$target")
[[ ! -d tests/fuzz/seeds/$target ]] || folders+=("tests/fuzz/seeds/$target")
mkdir -p "${folders[0]}"
exec "$out/tests/fuzz/fuzz_$target" -max_total_time="${2:-60}" -timeout=120 -len_control=0 \
    -artifact_prefix="$out/" "${folders[@]}"
