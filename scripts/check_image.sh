#!/usr/bin/env bash
# Builds the Dockerfile, trains in a container, stops it, and resumes by id in a second one. That one then runs a job as
# `worker` and another as `serve`.
#   scripts/check_image.sh [BUILD OPTIONS]
# It needs root, buildah, debootstrap and curl, but no container engine and no image registry: the base is made here.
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

new_container() {
    container="$("${buildah[@]}" from --pull-never train-lora)"
}
inside() {
    # The RunPod SDK's own checks would call a public address.
    "${buildah[@]}" run --volume "$work/data:/data" --env HF_HUB_OFFLINE=1 --env AWS_EC2_METADATA_DISABLED=true \
        --env RUNPOD_SKIP_AUTO_SYSTEM_CHECKS=true --env RUNPOD_SKIP_GPU_CHECK=true \
        --env TRAIN_LORA_ALLOW_PATHS=/opt/recipes "$container" -- tini -s -- "$@"
}

new_container
inside python -c 'import av, pillow_heif'
installed="$(inside pip list --format freeze --exclude pip --exclude setuptools --exclude train-lora)"
if tr 'A-Z_.' 'a-z--' <<< "${installed//+cpu/}" | grep -vxFf <(tr . - < deploy/constraints.txt); then
    echo "deploy/constraints.txt does not lock the packages above" >&2
    exit 1
fi

job=(/opt/recipes/quickstart.yaml --job-id job --set train.steps=10 --set samples=null --set output=/data/out)
# shellcheck disable=SC2016
inside sh -c 'test "$(id -u)" != 0 || exit 1
    entrypoint "$@" & until ls runs/jobs/job/checkpoints/*/*/manifest.json 2> /dev/null; do sleep 1; kill -0 $! || exit 1; done
    python -m trainer.entry.alive && kill -TERM $! && wait $!; test $? = 75' sh "${job[@]}" --set checkpoint.every_steps=2
new_container
inside entrypoint resume job --json > "$work/events"
grep -q '"from_step": [1-9]' "$work/events"
test -s "$work/data/out/adapter_model.safetensors"
echo "The image trained, saved on SIGTERM, and resumed in a second container."

request() {
    echo '{"input": {"job_id": "'"$1"'", "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
        "data": {"source": "/opt/recipes/data/lighthouse.jsonl"}, "train": {"steps": 2}}}'
}
inside entrypoint worker --test_input "$(request by-worker)"
inside entrypoint fetch by-worker by-worker
echo "As a RunPod worker, it ran one request."

# The server is stopped from within, once the file `done` appears, as a container's own signal would reach it.
port="$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')"
# shellcheck disable=SC2016
inside sh -c 'entrypoint serve --port "$1" & while [ -d /data/runs ] && [ ! -e done ]; do sleep 1; kill -0 $! || exit 1; done
    python -m trainer.entry.alive; health=$?; kill -TERM $! && wait $!; exit $health' sh "$port" &
ask=(curl --silent --show-error --fail --noproxy '*')
"${ask[@]}" --retry 60 --retry-connrefused --retry-delay 1 "http://127.0.0.1:$port/health"
"${ask[@]}" --json "$(request by-server)" "http://127.0.0.1:$port/runsync?wait=300000" | grep '"COMPLETED"' > /dev/null
"${ask[@]}" "http://127.0.0.1:$port/artifacts/by-server/adapter_model.safetensors" > "$work/served"
touch "$work/data/done" && wait $!
cmp "$work/served" "$work/data/by-worker/adapter_model.safetensors"
echo "As a server, it made the same adapter from the same request."
