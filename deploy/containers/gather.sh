#!/usr/bin/env bash
# gather.sh ROOT PROGRAM...: makes ROOT a root folder in which these programs run, with nothing to
# spare. Of each Debian package that a library comes from it keeps the copyright notice, and the
# record by which image scanners know its version.
set -euo pipefail

root=$1
shift
install -D -m 755 -t "$root/usr/local/bin" "$@"
mkdir -p "$root/etc" "$root/var/lib/dpkg/status.d"
echo 'hosts: files dns' >"$root/etc/nsswitch.conf"

libraries=$(ldd "$@")
if grep 'not found' <<<"$libraries" >&2; then
    exit 1
fi
patterns=()
while read -r library; do
    install -D "$library" "$root$library"
    patterns+=("*${library#/usr}") # dpkg knows some by /lib and some by /usr/lib
done < <(grep -oP '/\S+(?= \(0x)' <<<"$libraries" | sort -u)

command -v dpkg-query >/dev/null || exit 0
for package in $(dpkg-query --search "${patterns[@]}" | grep -oP '^[^ :]+(?=:)' | sort -u); do
    dpkg-query --status "$package" >"$root/var/lib/dpkg/status.d/$package"
    notice=/usr/share/doc/$package/copyright
    [[ ! -f $notice ]] || install -D -m 644 "$notice" "$root$notice"
done
install -m 644 /etc/os-release "$root/etc/"
