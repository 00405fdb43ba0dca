#!/usr/bin/env bash
# Checks the exports of every family against transformers and llama.cpp, which it installs into FOLDER.
# Usage, in an environment with the dev extra: end_to_end/exports.sh [FOLDER]. llama.cpp needs micromamba.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
readers=$(realpath -m "${1:-$root/.venv-readers}")
cd "$root"
end_to_end/install_readers.sh "$readers"
source "$readers/readers.env"

JAX_PLATFORMS=cpu XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true" \
  OMP_NUM_THREADS=1 python -m pytest -q -rsfE end_to_end/test_export.py end_to_end/test_llama_cpp.py
