#!/usr/bin/env bash
# Usage: scripts/build_image.sh cpu|tpu|gpu IMAGE [amd64|arm64]. Then push IMAGE, and give it to launch as --docker-image.
# The last is the nodes' processor. GB200 nodes are arm64.
set -euo pipefail
target=${1:?cpu, tpu or gpu} image=${2:?the name of the image} processor=${3:-amd64}
case $target/$processor in
  [ctg]pu/amd64 | [cg]pu/arm64) ;;
  *) echo "error: there is no $target image for $processor. Give cpu or gpu with amd64 or arm64, or tpu with amd64." >&2; exit 2 ;;
esac
exec docker build --platform "linux/$processor" --target "$target" --tag "$image" "$(dirname "$0")/.."
