#!/usr/bin/env bash
# Installs this checkout and the real Transformer Engine into the environment FOLDER. It needs g++, and no GPU.
# Usage: end_to_end/install_te.sh FOLDER [PYTHON]. Then: source FOLDER/te.env
# The extension is built without optimisation, which is enough for compiling. For training, install the te extra.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
[[ -e $1/bin/python ]] || "${2:-python3}" -m venv "$1"
"$1/bin/python" -m pip install --quiet --disable-pip-version-check -c "$root/constraints.txt" -e "${root}[cuda]" pytest
"$root/scripts/build_te.sh" "$1" -O0 -g0
