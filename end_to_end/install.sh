#!/usr/bin/env bash
# Installs the package into a new environment outside the checkout, and trains a preset and the examples there.
# Usage: end_to_end/install.sh wheel|git PYTHON. "git" installs the last commit. Expected: "installed and trained".
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT
"$2" -m venv "$folder/env"
pip=("$folder/env/bin/python" -m pip --quiet --disable-pip-version-check)

if [[ $1 == wheel ]]; then
  "${pip[@]}" wheel --no-deps --wheel-dir "$folder" "$root"
  "${pip[@]}" install -c "$root/constraints.txt" "$folder"/*.whl
else
  "${pip[@]}" install "git+file://$root"
fi

mkdir "$folder/empty" && cd "$folder/empty"
seq 2000 > numbers.txt
settings=(
  base.yml run_name=installed jax_cache_dir= model_name=qwen3-0.6b override_model_config=true base_emb_dim=32
  base_mlp_dim=64 base_num_decoder_layers=2 head_dim=8 vocab_size=512 max_target_length=64 steps=3 gcs_metrics=false
  dataset_type=grain grain_file_type=text grain_train_files=numbers.txt tokenizer_type=bytes max_new_tokens=4
)
"$folder/env/bin/maxtext" train "${settings[@]}"
"$folder/env/bin/python" -m maxtext.generate "${settings[@]}"
test -d maxtext_output/installed/checkpoints/2/items

# Each example runs as its run.yml says, from a folder that holds examples/ but no source.
cp -r "$root/examples" examples
for example in examples/*/; do
  "$folder/env/bin/maxtext" train "${example}run.yml" steps=3 jax_cache_dir=
  "$folder/env/bin/maxtext" plan "${example}run.yml" compile_topology=h100-8 > /dev/null
done
echo "installed and trained"
