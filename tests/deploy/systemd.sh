#!/usr/bin/env bash
# Runs deploy/systemd/psd@.service under this machine's systemd, which boots for the purpose in
# namespaces of its own, with no network and an empty /etc and /var. Needs root, and tests/run.sh's
# build.
# shellcheck source=tests/deploy/common.sh
source "$(dirname "$0")/common.sh"

# boot FOLDER: as process 1 of new namespaces. The kernel's settings are read-only there.
boot() {
    local root=$1 name
    mount -t tmpfs -o mode=755 none "$root"
    mkdir -p "$root"/{dev,etc/systemd/system,proc,run,sys,tmp,usr,var/tmp,old}
    mount --bind -o ro /usr "$root/usr"
    for name in "$root"/usr/{local,lib/systemd/{system/*.wants,system-generators}}; do
        mount -t tmpfs -o mode=755 none "$name"
    done
    for name in bin lib lib64 sbin; do ln -s "usr/$name" "$root/$name"; done
    for name in null zero full random urandom tty; do cp -a "/dev/$name" "$root/dev/"; done
    mount -t proc none "$root/proc"
    mount --bind -o ro "$root/proc/sys" "$root/proc/sys"
    mount -t sysfs -o ro none "$root/sys"
    mount -t cgroup2 none "$root/sys/fs/cgroup"
    printf '%s\n' root:x:0:0::/:/bin/sh trainer:x:1000:1000::/:/bin/sh >"$root/etc/passwd"
    printf '%s\n' root:x:0: trainer:x:1000: >"$root/etc/group"
    echo "127.0.0.1 localhost" >"$root/etc/hosts"
    install -D -t "$root/usr/local/bin" "$build"/{psd/psd,psd/psctl,trainer/worker}
    install -D -t "$root/usr/local/libworker" "$build/libworker/libworker.so.0"
    install -D -m 644 -t "$root/deploy/systemd" deploy/systemd/*
    cd "$root"
    pivot_root . old
    umount --lazy /old
    mount --make-rshared / # as systemd expects of whoever starts a container
    exec env -i container=other setpriv --bounding-set=-sys_module,-sys_time,-sys_rawio,-syslog \
        /lib/systemd/systemd --unit=systemd-journald.service
}

# Runs inside. It begins with the commands of docs/deploy.md.
check() {
    trap 'journalctl --no-pager -o cat -u "psd@*" | tail -n 50' ERR
    await systemctl is-active systemd-journald
    install -m 644 deploy/systemd/*.service /etc/systemd/system/
    install -D -m 644 deploy/systemd/example.env /etc/psd/main.env
    systemctl enable --now psd@main
    psctl status --ps localhost:50000 --secret-file /etc/psd/secret
    [[ $(stat -c %a /etc/psd/secret) == 600 ]]

    export PSD_PS=:50000 PSD_SECRET_FILE=/tmp/secret
    install -o trainer -m 400 /etc/psd/secret /tmp/secret
    local job=(setpriv --reuid=1000 --regid=1000 --clear-groups worker --model lenet --batch-size 4)
    echo "== Another user's worker gets TCP"
    "${job[@]}" --steps 5 | grep '1 over TCP'

    echo "== A restart writes a checkpoint, and a kill or a freeze leads to a restart"
    mkdir /etc/systemd/system/psd@.service.d
    printf '[Service]\nWatchdogSec=3\n' >/etc/systemd/system/psd@.service.d/test.conf
    systemctl daemon-reload
    "${job[@]}" --steps 100000 &>/tmp/log &
    await grep '^10' /tmp/log
    systemctl restart psd@main
    await grep -E 'rolls back to the checkpoint of step [0-9]{2}' /tmp/log
    for signal in KILL STOP; do
        : >/tmp/log
        systemctl kill --signal=$signal psd@main
        await grep 'back in the job' /tmp/log
    done
    journalctl -u psd@main | grep 'Watchdog timeout'
    sleep 7
    [[ $(systemctl show --value -p NRestarts psd@main) == 2 ]]

    echo "== psctl stop is final, and root can read the checkpoints"
    psctl stop
    wait $!
    await sh -c 'systemctl show psd@main | grep -x ActiveState=inactive'
    PSD_PS='' psctl export /tmp/model.safetensors --from /var/lib/psd/main

    echo "== With User=, that user's workers share memory with psd"
    printf '[Service]\nUser=trainer\n' >/etc/systemd/system/psd@.service.d/test.conf
    systemctl daemon-reload
    systemctl start psd@main
    "${job[@]}" --steps 5 --restart | grep '1 by shared memory'
    systemctl stop psd@main

    echo "== With copies, units are restarted in turn and killed, and no step is lost"
    rm /etc/systemd/system/psd@.service.d/test.conf
    systemctl daemon-reload
    for i in 0 1; do
        printf '%s\n' "PSD_SHARD=$i/2" "PSD_LISTEN=:5000$i" PSD_COPIES=2 >"/etc/psd/$i.env"
    done
    systemctl start psd@0 psd@1
    "${job[@]}" --ps :50000,:50001 --steps 100000 &>/tmp/log &
    await grep '^10' /tmp/log
    for action in "restart psd@0" "restart psd@1" "kill --signal=KILL psd@0"; do
        # shellcheck disable=SC2086
        systemctl $action
        await sh -c 'psctl status | grep -cE "^[^ ]+ +up +[01] +[01] " | grep -x 2'
    done
    psctl stop
    wait $!
    grep 'checkpoint of step' /tmp/log && return 1

    echo "== A wrong flag is not tried again"
    echo PSD_SHARD=2/2 >/etc/psd/wrong.env
    systemctl start psd@wrong && return 1
    systemctl is-failed psd@wrong

    echo "== The secret was never replaced, and without one psd does not start"
    cmp /etc/psd/secret /tmp/secret
    rm /etc/psd/secret /etc/systemd/system/psd-secret.service
    systemctl daemon-reload
    systemctl start psd@main && return 1
    systemctl is-failed psd@main
}

folder=$(mktemp -d)
group=$(findmnt -n -f -t cgroup2 -o TARGET)$(sed -n 's/^0:://p' /proc/self/cgroup)/psd-test-$$
mkdir "$group"
finish() {
    kill -KILL "$!"
    wait "$!" 2>/dev/null || true
    await find "$group" -depth -type d -delete
    rmdir "$folder"
}
trap finish EXIT
(
    echo 0 >"$group/cgroup.procs"
    build=$build exec unshare --mount --pid --net --uts --ipc --cgroup --fork --kill-child \
        bash -euc "$(declare -f boot); boot $folder" </dev/null
) &
await grep . "/proc/$!/task/$!/children"
init=$(tr -d ' ' <"/proc/$!/task/$!/children")
await test -S "/proc/$init/root/run/systemd/private" -a -e "/proc/$init/root/deploy"
nsenter --target "$init" --mount --pid --net --uts --ipc env -i PATH=/usr/local/bin:/usr/bin \
    bash -Eeuo pipefail -c "$(declare -f await check); check"
echo "the unit passed"
