#!/usr/bin/env bash
# Installs the committed project outside the checkout, from a wheel and from a git URL, and trains with each.
set -euo pipefail
checkout="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
python3 -m venv env
env/bin/pip install --quiet torch==2.13.0
env/bin/pip wheel --quiet --no-deps "$checkout"
for package in "$(echo ./train_lora-*.whl)" "git+file://$checkout"; do
    env/bin/pip install --quiet "$package"
    env/bin/train-lora examples
    env/bin/train-lora recipes/quickstart.yaml --set train.steps=2 --set samples=null --set data.validation=null
    test -s out/quickstart/adapter_model.safetensors
    env/bin/train-lora report "$(ls runs/jobs)" report.html
    echo "Trained, installed from $package"
    env/bin/pip uninstall --quiet --yes train-lora
    rm -r recipes runs out
done
