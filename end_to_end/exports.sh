#!/usr/bin/env bash
# Checks the exports of every family against transformers and llama.cpp, which it installs into FOLDER.
# Usage, in an environment with the dev extra: end_to_end/exports.sh [FOLDER]. llama.cpp needs micromamba.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
readers=$(realpath -m "${1:-$root/.venv-readers}")
cd "$root"

# CI has PyTorch's CPU build for this version on Python 3.11. Elsewhere pip takes the CUDA build, which also works.
export TORCH_PYTHON=$readers/torch/bin/python
if [[ ! -e $TORCH_PYTHON ]]; then
  for python in python3.11 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.11*/bin/python python; do
    "$python" -c 'import ensurepip' 2>/dev/null && break
  done
  "$python" -m venv "$readers/torch"
fi
install=("$TORCH_PYTHON" -m pip install --quiet --disable-pip-version-check --no-compile)
"${install[@]}" torch==2.13.0 'transformers==5.27.*' gguf==0.19.0 sentencepiece
"${install[@]}" --no-deps ai2-olmo-core==3.0.0

# The packages of later builds leave out convert_hf_to_gguf.py.
export LLAMA_CPP=$readers/llama.cpp/bin
if [[ ! -e $LLAMA_CPP/convert_hf_to_gguf.py ]] &&
  ! micromamba create --yes --quiet --prefix "$readers/llama.cpp" --channel conda-forge 'llama.cpp=8646=cpu*'; then
  echo "warning: micromamba is missing or could not install llama.cpp, so the checks against it skip." >&2
  unset LLAMA_CPP
fi

JAX_PLATFORMS=cpu XLA_FLAGS="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true" \
  OMP_NUM_THREADS=1 python -m pytest -q -rsfE end_to_end/test_export.py end_to_end/test_llama_cpp.py
