#!/usr/bin/env bash
# Run on every host of two TPU slices, with a new output folder that they share. Expected: "passed".
set -euo pipefail
exec python3 "$(dirname "$0")/on_hardware.py" "${PLATFORM:-tpu}" "${1:?give an output folder}" num_slices=2 \
  enable_diloco=true dcn_diloco_parallelism=2 diloco_sync_period=4 "${@:2}"
