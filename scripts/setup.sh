#!/usr/bin/env bash
# Makes .venv and installs the project into it, with the extras named in $1. Source it to stay inside.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
extras="${1:-all}"
[ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
# shellcheck disable=SC1091
. .venv/bin/activate
stamp=".venv/installed-$extras"
if ! cmp -s pyproject.toml "$stamp"; then
    echo "Installing into .venv; the first time takes a few minutes" >&2
    pip install --quiet --no-compile torch==2.13.0  # the release that is tested
    pip install --quiet --no-compile --editable ".[$extras]"
    python -m compileall -qq -j0 .venv/lib trainer || true  # on all cores, unlike pip; some files are templates
    cp pyproject.toml "$stamp"
fi
