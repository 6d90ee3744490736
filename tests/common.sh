# shellcheck shell=bash
# Sourced by the scripts that test, lint and measure. It moves to the root of the checkout.
set -euo pipefail

build=$(realpath -m "${PSD_BUILD:-$(dirname "${BASH_SOURCE[0]}")/../build}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PSD_BUILD=$build
unset PYTHONDONTWRITEBYTECODE # or each import of PyTorch compiles it again
# shellcheck disable=SC2034
venv=${XDG_CACHE_HOME:-$HOME/.cache}/psd/venv

# configure FOLDER [OPTION...]: a build with the tests in it. It speaks only if it fails.
configure() {
    local verb=setup output
    [[ ! -f $1/build.ninja ]] || verb=configure
    if ! output=$(meson "$verb" "$@" -Dtests=true 2>&1); then
        echo "$output" >&2
        return 1
    fi
}
