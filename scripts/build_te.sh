#!/usr/bin/env bash
# Adds Transformer Engine to the environment FOLDER, which has the cuda extra. It needs g++, and no GPU.
# Usage: scripts/build_te.sh FOLDER [G++ FLAGS]. Then: source FOLDER/te.env
set -euo pipefail
folder=$(realpath "$1")
version=2.21.0
pip=("$folder/bin/python" -m pip install --quiet --disable-pip-version-check)
"${pip[@]}" -c "$(dirname "$0")/../constraints.txt" "transformer-engine==$version" "transformer-engine-cu13==$version" \
  pybind11 setuptools wheel nvidia-cudnn-frontend nvidia-nvtx nvidia-curand

site=$("$folder/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
nvidia=$site/nvidia
ln -sf libnccl.so.2 "$nvidia/nccl/lib/libnccl.so"
libraries=$nvidia/cu13/lib:$nvidia/cudnn/lib:$nvidia/nccl/lib
printf 'export PATH=%q:$PATH LD_LIBRARY_PATH=%q\n' "$folder/bin" "$libraries" > "$folder/te.env"
source "$folder/te.env"

printf '#!/bin/sh\nexec g++ "$@" %s\n' "${*:2}" > "$folder/bin/te-g++"
chmod +x "$folder/bin/te-g++"
export CC=te-g++ CXX=te-g++ CUDA_HOME=$nvidia/cu13 LIBRARY_PATH=$libraries
export CPATH=$nvidia/cu13/include:$nvidia/cudnn/include:$nvidia/nccl/include:$site/include
"${pip[@]}" --no-build-isolation --no-deps "transformer-engine-jax==$version"
JAX_PLATFORMS=cpu python -c 'import transformer_engine.jax; print("Transformer Engine is installed")'
