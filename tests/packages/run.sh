#!/usr/bin/env bash
# Installs psd in every way that docs/install.md offers, away from the checkout, and runs it.
# It needs root, for chroots, and fetches from Debian and PyPI. Arguments go to pytest:
#     tests/packages/run.sh -k debian
# shellcheck source=tests/common.sh
source "$(dirname "$0")/../common.sh"

deploy/setup.sh packages
exec "$venv/bin/pytest" -v --timeout 1800 tests/packages/check_packages.py "$@"
