#!/usr/bin/env bash
# Run on every host of one TPU slice, with a new output folder that they share. Expected: "passed".
set -euo pipefail
exec python3 "$(dirname "$0")/on_hardware.py" "${PLATFORM:-tpu}" "${1:?give an output folder}" num_slices=1 "${@:2}"
