#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
install_for_tests
cd "$root"
# Nearly all of the time goes to compiling tiny programs, which LLVM then need not optimise.
quickly="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
export XLA_FLAGS="$quickly --xla_cpu_parallel_codegen_split_count=1 ${XLA_FLAGS:-}"
# Each worker may take a GPU, so none takes all of its memory.
XLA_PYTHON_CLIENT_PREALLOCATE=false exec python -m pytest -q -n 2 --dist loadfile -m "not slow" "$@"
