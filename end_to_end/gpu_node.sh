#!/usr/bin/env bash
# Run on one GPU node, with a new output folder. Expected: "passed".
set -euo pipefail
exec python3 "$(dirname "$0")/on_hardware.py" "${PLATFORM:-gpu}" "${1:?give an output folder}" "${@:2}"
