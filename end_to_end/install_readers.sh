#!/usr/bin/env bash
# Installs transformers, PEFT and llama.cpp, which read our exports, into FOLDER. llama.cpp needs micromamba.
# Usage: end_to_end/install_readers.sh FOLDER. Then: source FOLDER/readers.env
set -euo pipefail
readers=$(realpath -m "${1:?give a folder}")

# CI has PyTorch's CPU build for this version on Python 3.11. Elsewhere pip takes the CUDA build, which also works.
torch_python=$readers/torch/bin/python
if [[ ! -e $torch_python ]]; then
  for python in python3.11 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.11*/bin/python python; do
    "$python" -c 'import ensurepip' 2>/dev/null && break
  done
  "$python" -m venv "$readers/torch"
fi
install=("$torch_python" -m pip install --quiet --disable-pip-version-check --no-compile)
"${install[@]}" torch==2.13.0 'transformers==5.27.*' peft==0.22.0 gguf==0.19.0 sentencepiece
"${install[@]}" --no-deps ai2-olmo-core==3.0.0
printf 'export TORCH_PYTHON=%q\n' "$torch_python" > "$readers/readers.env"

# The packages of later builds leave out convert_hf_to_gguf.py.
if [[ -e $readers/llama.cpp/bin/convert_hf_to_gguf.py ]] ||
  micromamba create --yes --quiet --prefix "$readers/llama.cpp" --channel conda-forge 'llama.cpp=8646=cpu*'; then
  printf 'export LLAMA_CPP=%q\n' "$readers/llama.cpp/bin" >> "$readers/readers.env"
else
  echo "warning: micromamba is missing or could not install llama.cpp, so the checks against it skip." >&2
fi
