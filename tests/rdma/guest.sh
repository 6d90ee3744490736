#!/usr/bin/env bash
# guest.sh KERNEL VENV [PYTEST ARGUMENT...]: the first process of run.sh's guest.
set -euo pipefail
export PATH=/usr/sbin:/usr/bin:/sbin:/bin HOME=/run/home TMPDIR=/run/tmp LANG=C.UTF-8
kernel=$1 venv=$2
shift 2

mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t tmpfs tmpfs /run
mkdir "$HOME" "$TMPDIR" /dev/shm
ln -s /proc/self/fd /dev/fd
modprobe --dirname "$kernel" --all crc32_generic rdma_rxe veth bridge sch_tbf sch_netem
ulimit -l unlimited
ip link set lo up

cd "$(dirname "$0")/../.."
status=0
"$venv/bin/pytest" -p no:cacheprovider --color=no --no-summary --tb=short --timeout=900 -v tests/rdma/check_rdma.py "$@" || status=$?
echo "guest: pytest ended with $status"
busybox poweroff -f
