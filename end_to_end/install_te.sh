#!/usr/bin/env bash
# Installs this checkout and the real Transformer Engine into the environment FOLDER. It needs g++, and no GPU.
# Usage: end_to_end/install_te.sh FOLDER [PYTHON]. Then: source FOLDER/te.env
# The extension is built without optimisation, which is enough for compiling. For training, install the te extra.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$(realpath -m "$1")
version=2.21.0
[[ -e $folder/bin/python ]] || "${2:-python3}" -m venv "$folder"
pip=("$folder/bin/python" -m pip install --quiet --disable-pip-version-check)
"${pip[@]}" -c "$root/constraints.txt" -e "$root[cuda]" pytest "transformer-engine==$version" \
  "transformer-engine-cu13==$version" pybind11 setuptools wheel nvidia-cudnn-frontend nvidia-nvtx nvidia-curand

site=$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
nvidia=$site/nvidia
ln -sf libnccl.so.2 "$nvidia/nccl/lib/libnccl.so"
libraries=$nvidia/cu13/lib:$nvidia/cudnn/lib:$nvidia/nccl/lib
printf 'export PATH=%q:$PATH LD_LIBRARY_PATH=%q\n' "$folder/bin" "$libraries" > "$folder/te.env"
source "$folder/te.env"

printf '#!/bin/sh\nexec g++ "$@" -O0 -g0\n' > "$folder/bin/quick-g++"
chmod +x "$folder/bin/quick-g++"
export CC=quick-g++ CXX=quick-g++ CUDA_HOME=$nvidia/cu13 LIBRARY_PATH=$libraries
export CPATH=$nvidia/cu13/include:$nvidia/cudnn/include:$nvidia/nccl/include:$site/include
"${pip[@]}" --no-build-isolation --no-deps "transformer-engine-jax==$version"
JAX_PLATFORMS=cpu python -c 'import transformer_engine.jax; print("Transformer Engine is installed")'
