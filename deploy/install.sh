#!/bin/sh
# The image's install step: servekit, from this folder, into ./venv. The Dockerfile sets the variables.
set -eu

pip_install() {
    venv/bin/python -m pip install --quiet --no-cache-dir --constraint constraints.txt "$@"
}

python3 -m venv venv
case "$VARIANT" in
cpu) pip_install --no-deps --index-url "$CPU_TORCH_INDEX" torch torchvision ;;
gpu) EXTRAS="${EXTRAS:+$EXTRAS,}onnx-gpu" ;; # torch's usual wheels bring CUDA's libraries
*)
    echo "VARIANT can't be '$VARIANT'. Use cpu or gpu." >&2
    exit 1
    ;;
esac
pip_install ".${EXTRAS:+[$EXTRAS]}"

if [ "$VARIANT" = cpu ] && ls -d venv/lib/*/site-packages/nvidia >/dev/null 2>&1; then
    echo "CUDA wheels were installed. Set CPU_TORCH_INDEX to an index of CPU-only builds." >&2
    exit 1
fi
