#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
install_for_tests
cd "$root"
compile_quickly
# Each worker may take a GPU, so none takes all of its memory.
XLA_PYTHON_CLIENT_PREALLOCATE=false exec python -m pytest -q -n 2 --dist loadfile -m "not slow" "$@"
