# shellcheck shell=bash
# shellcheck source=tests/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"

# await COMMAND...: runs it in silence until it succeeds.
await() {
    local deadline=$((SECONDS + 180))
    until "$@" &>/dev/null; do
        ((SECONDS < deadline)) || { echo "waited in vain for: $*" >&2 && return 1; }
        sleep 0.5
    done
}
