#!/usr/bin/env bash
# Builds the Debian package of the working tree, in a temporary copy.
set -euo pipefail

usage() {
    cat <<'END'
Usage: deploy/debian/build.sh [-DOPTION=VALUE...]

Writes dist/psd_VERSION_ARCHITECTURE.deb, and prints its path. Options go to meson, such as
-Dcuda=disabled, or -Dtrainer=disabled for a host that only runs shards. The package's maintainer
is DEBFULLNAME and DEBEMAIL, or else git's user, or else this account.
END
}

for option; do
    case $option in
    -D*=*) ;;
    -h | --help) usage && exit ;;
    *) usage >&2 && exit 2 ;;
    esac
done

cd "$(dirname "$0")/../.."
deploy/setup.sh deb
version=$(sed -n "s/^  version: '\(.*\)',$/\1/p" meson.build)
name=${DEBFULLNAME:-$(git config user.name 2>/dev/null || id -un)}
email=${DEBEMAIL:-$(git config user.email 2>/dev/null || echo "$(id -un)@$(uname -n)")}

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
source=$scratch/psd
mkdir "$source"
cp -R README.md CHANGELOG.md meson.build meson_options.txt deploy docs libworker proto psd trainer "$source"
cp -R deploy/debian "$source/debian"
cp deploy/systemd/psd@.service "$source/debian"
MAINTAINER="$name <$email>" perl -pi -e 's/\@MAINTAINER\@/$ENV{MAINTAINER}/' "$source/debian/control"
cat >"$source/debian/changelog" <<END
psd ($version) unstable; urgency=medium

  * Built from psd $version, commit $(git describe --always --dirty 2>/dev/null || echo unknown).

 -- $name <$email>  $(date -R -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}")
END

(cd "$source" && MESON_OPTIONS="${*@Q}" dpkg-buildpackage --build=binary --no-sign) >&2
mkdir -p dist
for package in "$scratch"/*.deb; do
    mv "$package" dist/
    echo "$PWD/dist/${package##*/}"
done
