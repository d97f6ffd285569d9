#!/usr/bin/env bash
# Every check and benchmark that needs an NVIDIA GPU, in an environment that has the `dev` extra. It downloads nothing.
# Arguments go to scripts.benchmark, which runs only if there are some.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
store="$(mktemp -d)"
trap 'rm -r "$store"' EXIT
for precision in auto fp32; do
    python -m trainer bench --store "$store" --precision "$precision"
done
timeout 540 python -m pytest tests/gpu --durations 5
[ $# = 0 ] || python -m scripts.benchmark "$@"
