# Sourced by the other scripts. Makes .venv if it is missing, and activates it.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# install EXTRAS: installs this checkout with pinned dependencies, unless that is done already.
install() {
  local stamp
  stamp="$root/.venv/installed-$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum | cut -d' ' -f1)"
  if [[ ! -e $stamp$1 ]]; then
    echo "Installing into $root/.venv" >&2
    (cd "$root" && python -m pip install --quiet --disable-pip-version-check -c constraints.txt -e ".$1")
    touch "$stamp$1" "$stamp" # An install with extras also counts as one without.
  fi
}

has_libtpu() { python -c 'import importlib.util, sys; sys.exit(not importlib.util.find_spec("libtpu"))'; }

# The tests use the real TPU compiler. It exists only for Linux on x86-64, and not every package index offers it.
install_for_tests() {
  if has_libtpu || python -m pip index versions libtpu &>/dev/null; then
    install "[dev,tpu]"
  else
    echo "warning: pip finds no libtpu for this machine, so the checks that compile for a TPU are skipped." >&2
    install "[dev]"
  fi
}

# Nearly all of the tests' time goes to compiling tiny programs, which LLVM then need not optimize.
compile_quickly() {
  local flags="--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
  export XLA_FLAGS="$flags --xla_cpu_parallel_codegen_split_count=1 ${XLA_FLAGS:-}"
}

if [[ ! -e $root/.venv/bin/activate ]]; then
  # Current JAX needs Python 3.12. On 3.11 the constraints choose an older one.
  for python in python3.12 python3.13 python3.14 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-4]*/bin/python python3 python ""; do
    [[ -n $python ]] || { echo "error: Python 3.11 or later is needed." >&2; exit 2; }
    "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  "$python" -m venv "$root/.venv"
fi
source "$root/.venv/bin/activate"
