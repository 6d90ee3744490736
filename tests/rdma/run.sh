#!/usr/bin/env bash
# tests/rdma/run.sh [PYTEST ARGUMENT...]: runs check_rdma.py on Soft-RoCE, in a QEMU guest with
# Debian's kernel. The guest sees this machine's files, cannot write them, and has no network card.
# shellcheck source=tests/common.sh
source "$(dirname "$0")/../common.sh"

deploy/setup.sh rdma
[[ -f $build/build.ninja ]] || configure "$build"
ninja -C "$build" --quiet psd/psd psd/psctl tests/bench/bench_worker tests/chaos/libfaulty_disk.so >&2
tests/chaos/build.sh address
tests/chaos/build.sh thread

# The guest is slow, and cannot keep what it compiles.
PYTHONPATH=tests:libworker/python "$venv/bin/python" -c 'import numpy.testing, numpy.random, harness.traffic'
"$venv/bin/pytest" --collect-only -q tests/rdma/check_rdma.py >/dev/null

# The kernel is only unpacked, so this machine's own boot is left alone.
kernel=${venv%/*}/kernel
if [[ ! -f $kernel/unpacked ]]; then
    rm -rf "$kernel" && mkdir -p "$kernel"
    (cd "$kernel" && apt-get -qq download "$(apt-cache depends linux-image-amd64 |
        awk '$1 == "Depends:" {print $2; exit}')")
    dpkg-deb --extract "$kernel"/*.deb "$kernel"
    rm "$kernel"/*.deb
    [[ -d $kernel/lib ]] || ln -s usr/lib "$kernel/lib"
    /sbin/depmod --basedir "$kernel" "$(ls "$kernel/lib/modules")"
    touch "$kernel/unpacked"
fi
release=$(ls "$kernel/lib/modules")

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir "$work"/{first,first/host}
cp /bin/busybox "$work/first"
/sbin/modprobe --dirname "$kernel" --set-version "$release" --show-depends --all \
    virtio_pci 9pnet_virtio 9p | awk '$1 == "insmod" && !seen[$2]++ {print $2}' >"$work/modules"
xargs cp -t "$work/first" <"$work/modules"
{
    echo '#!/busybox sh'
    sed 's|.*/|/busybox insmod /|' "$work/modules"
    echo '/busybox mount -t 9p -o ro,trans=virtio,cache=loose,msize=512000 host /host'
    echo "exec /busybox switch_root /host /bin/bash $work/second"
} >"$work/first/init"
chmod +x "$work/first/init"
(cd "$work/first" && find . | cpio --quiet -o -H newc >../initrd)
printf '%q ' exec env "PSD_BUILD=$build" "$PWD/tests/rdma/guest.sh" "$kernel" "$venv" "$@" >"$work/second"

# With fixed addresses, QEMU translates each program once and not at each start.
timeout --foreground 7200 qemu-system-x86_64 -accel tcg -cpu Westmere -smp 1 -m 3G \
    -nodefaults -nic none -display none -serial stdio -no-reboot \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    -kernel "$kernel/boot/vmlinuz-$release" -initrd "$work/initrd" \
    -append 'console=ttyS0 quiet loglevel=2 panic=-1 norandmaps mitigations=off' </dev/null |
    tee "$work/console"
grep -q '^guest: pytest ended with 0' "$work/console"
