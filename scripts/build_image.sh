#!/usr/bin/env bash
# Usage: scripts/build_image.sh cpu|tpu|gpu IMAGE. Then push IMAGE, and give it to launch as --docker-image.
set -euo pipefail
exec docker build --platform linux/amd64 --target "${1:?cpu, tpu or gpu}" --tag "${2:?the name of the image}" "$(dirname "$0")/.."
