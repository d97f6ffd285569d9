#!/bin/sh
# Chooses where hub models are cached: with those baked in, else on a network volume, where the next worker finds them.
set -eu
if [ -z "${HF_HUB_CACHE:-}${HF_HOME:-}" ]; then
    HF_HUB_CACHE=/opt/models
    if [ -z "$(ls -A /opt/models)" ] && [ -w /runpod-volume ]; then
        HF_HUB_CACHE=/runpod-volume/train-lora-models
    fi
    export HF_HUB_CACHE
fi
exec train-lora "$@"
