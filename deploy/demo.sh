#!/usr/bin/env bash
# Sets up, builds, and trains a small CNN on Fashion-MNIST with 2 psd and 2 worker processes over
# TCP. Arguments go to both workers:
#     deploy/demo.sh --mode async
#     deploy/demo.sh --wire bf16 --save cnn.safetensors
# PSD_BUILD names a finished build to use instead of making one in build-demo/.
set -euo pipefail

root=$(cd "$(dirname "$0")/.." && pwd)
build=${PSD_BUILD:-$root/build-demo}
data=${FASHION_MNIST:-/usr/share/datasets/fashion-mnist}
logs=$(mktemp -d)

say() {
    echo "demo: $*" >&2
}

clean_up() {
    local status=$? running log
    trap '' INT TERM HUP PIPE
    set +e
    # Nothing of the demo's is worth a wait. Disowned jobs die without a notice from the shell.
    mapfile -t running < <(jobs -pr)
    disown -a
    if ((${#running[@]} > 0)); then
        kill -KILL "${running[@]}" 2>/dev/null
        while kill -0 "${running[@]}" 2>/dev/null; do sleep 0.02; done
    fi
    if ((status > 0 && status < 128)); then
        for log in "$logs"/*; do
            [[ ! -s $log ]] || { say "the end of the log of ${log##*/}:" && tail -n 10 "$log" >&2; }
        done
    fi
    rm -rf "$logs"
    exit "$status"
}
trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM

# A shard takes a free port, and its log says which.
await_address() {
    local log=$1 pid=$2
    until [[ $(<"$log") =~ listening\ on\ (127\.0\.0\.1:[0-9]+) ]]; do
        kill -0 "$pid" 2>/dev/null || exit 1
        sleep 0.05
    done
    servers+=${servers:+,}${BASH_REMATCH[1]}
}

if [[ -z ${PSD_BUILD:-} ]]; then
    "$root/deploy/setup.sh" demo
    say "building in $build"
    if [[ ! -f $build/build.ninja ]]; then
        meson setup "$build" "$root" -Dtrainer=enabled -Dcuda=disabled >"$logs/meson" 2>&1
        rm "$logs/meson"
    fi
    ninja -C "$build" psd/psd trainer/worker >&2
fi

servers=
for shard in 0 1; do
    : >"$logs/psd-$shard"
    "$build/psd/psd" --shard "$shard/2" --listen 127.0.0.1:0 --threads 1 2>"$logs/psd-$shard" &
    await_address "$logs/psd-$shard" $!
done

threads=$(($(nproc) / 2))
threads=$((threads < 1 ? 1 : threads > 4 ? 4 : threads))
length=(--epochs 2)
[[ " $*" != *" --steps"* ]] || length=()
flags=(
    --ps "$servers" --workers 2 --transport tcp --cpus 1 --threads "$threads"
    --model cnn --data "$data" --batch-size 64 "${length[@]}" "$@"
)
say "two shards are up; two workers run this, and the output is the first one's:"
say "worker ${flags[*]}"
"$build/trainer/worker" "${flags[@]}" &
workers=($!)
"$build/trainer/worker" "${flags[@]}" >"$logs/worker-1" 2>&1 &
workers+=($!)

# Whichever fails first ends the demo, since the other might wait for it for ever.
while kill -0 "${workers[0]}" 2>/dev/null && kill -0 "${workers[1]}" 2>/dev/null; do
    sleep 0.2
done
kill -0 "${workers[1]}" 2>/dev/null || wait "${workers[1]}"
wait "${workers[0]}"
wait "${workers[1]}"
