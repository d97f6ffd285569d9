#!/usr/bin/env bash
# Installs what is needed and trains the quickstart recipe. Arguments go to train-lora.
# shellcheck source=scripts/setup.sh
. "$(dirname "$0")/setup.sh" all
exec train-lora recipes/quickstart.yaml "$@"
