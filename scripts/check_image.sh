#!/usr/bin/env bash
# Builds the Dockerfile, trains in a container, stops it, and resumes by id in a second one.
#   scripts/check_image.sh [BUILD OPTIONS]
# It needs root, buildah and debootstrap, but no container engine and no image registry: the base is made here.
# WHEELS may name a folder that holds the CPU build of torch. The base trusts the certificates that this machine does.
set -euo pipefail
cd "$(dirname "$0")/.."
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
export STORAGE_DRIVER=vfs BUILDAH_ISOLATION=chroot
buildah=(buildah --root "$work/images" --runroot "$work/run")

debootstrap --variant=minbase bookworm "$work/base" > "$work/debootstrap.log"
install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$work/base/etc/host-certificates.pem"
base="$("${buildah[@]}" from scratch)"
"${buildah[@]}" add --quiet "$base" "$work/base" /
"${buildah[@]}" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin --env PIP_CERT=/etc/host-certificates.pem \
    --env SSL_CERT_FILE=/etc/host-certificates.pem "$base"
for name in $(compgen -e HF_HUB_ || true); do
    "${buildah[@]}" config --env "$name=${!name}" "$base"
done
"${buildah[@]}" commit --quiet --rm "$base" base

mkdir "$work/wheels" && install -d -m 777 "$work/data"
"${buildah[@]}" bud --pull-never --format docker --tag train-lora --build-arg BASE=localhost/base \
    --volume "${WHEELS:-$work/wheels}:/wheels:ro" --build-arg PIP_OPTIONS="--quiet --find-links /wheels" \
    --build-arg MODELS=HuggingFaceTB/SmolLM2-135M-Instruct "$@" .

in_new_container() {
    local container
    container="$("${buildah[@]}" from --pull-never train-lora)"
    "${buildah[@]}" run --volume "$work/data:/data" --env HF_HUB_OFFLINE=1 "$container" -- tini -s -- "$@"
}
job=(/opt/recipes/quickstart.yaml --job-id job --set train.steps=10 --set samples=null --set output=/data/out)
# shellcheck disable=SC2016
in_new_container sh -c 'test "$(id -u)" != 0 || exit 1
    entrypoint "$@" & until ls runs/jobs/job/checkpoints/*/*/manifest.json 2> /dev/null; do sleep 1; kill -0 $! || exit 1; done
    python -m trainer.entry.alive && kill -TERM $! && wait $!; test $? = 75' sh "${job[@]}" --set checkpoint.every_steps=2
in_new_container entrypoint resume job --json > "$work/events"
grep -q '"from_step": [1-9]' "$work/events"
test -s "$work/data/out/adapter_model.safetensors"
echo "The image trained, saved on SIGTERM, and resumed in a second container."
