#!/usr/bin/env bash
# Every check that needs an NVIDIA GPU, on generated models and with no network. Each part is ended after 9.5 minutes.
#
#   scripts/gpu_checks.sh [PART...]       gate, tests, resume, bits, shard, timing; all of them by default
#   scripts/gpu_checks.sh wheels DIR      where there is a network: downloads what a stock GPU image lacks
#   scripts/gpu_checks.sh ROWS.jsonl ...  all parts, then scripts.benchmark with these arguments
#
# WHEELS=DIR installs those wheels in a temporary folder first. REHEARSE=1 runs without a GPU, at small sizes.
set -euo pipefail
cd "$(dirname "$0")/.."
parts=(gate tests resume bits shard timing)
benchmark=()

if [ "${1:-}" = wheels ]; then
    python3 -m pip download --quiet --no-deps --only-binary :all: --python-version "${PYTHON_VERSION:-3.12}" \
        --platform manylinux2014_x86_64 -r deploy/extra-wheels.txt -c deploy/constraints.txt -d "${2:?name a folder}"
    du -sh "$2"
    exit
elif [ -f "${1:-}" ]; then
    benchmark=("$@")
elif [ $# != 0 ]; then
    for part in "$@"; do
        [[ " ${parts[*]} " == *" $part "* ]] || { echo "$part is no file, and none of: ${parts[*]}" >&2; exit 2; }
    done
    parts=("$@")
fi

scratch="$(mktemp -d)"
trap 'rm -r "$scratch"' EXIT
# A worker sets USE_HUB_KERNELS itself, but most tests train in their own process.
export USE_HUB_KERNELS=0 HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
if [ -n "${WHEELS:-}" ]; then
    python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$scratch/site" "$WHEELS"/*.whl
    PYTHONPATH="$PYTHONPATH:$scratch/site"
fi
if [ -z "${REHEARSE:-}" ]; then
    python3 -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch sees no GPU")'
fi

failed=()
for part in "${parts[@]}"; do
    case "$part" in
        tests) command=(pytest tests/gpu --ignore tests/gpu/test_command_line.py --durations 5) ;;
        resume) command=(pytest tests/gpu/test_command_line.py --durations 5) ;;
        *) command=(scripts.card_trials "$part" ${REHEARSE:+--rehearse}) ;;
    esac
    began=$SECONDS
    # An interrupt lets the part end the jobs that it has started.
    timeout --signal INT --kill-after 15 570 python3 -m "${command[@]}" || failed+=("$part")
    echo "== $part took $((SECONDS - began)) s"
done
[ ${#benchmark[@]} = 0 ] || python3 -m scripts.benchmark "${benchmark[@]}"
[ ${#failed[@]} = 0 ] || { echo "Failed: ${failed[*]}" >&2; exit 1; }
