#!/usr/bin/env bash
# Trains a small model on Python's own documentation, then samples from it. Arguments are key=value settings.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
install ""

data=maxtext_output/quickstart-data
python "$root/scripts/sample_text.py" "$data"

# So little text would get one stream of documents, which pads the last batch of each epoch. Two fill it from the next.
settings=(
  "$root/configs/runs/quickstart.yml" "run_name=quickstart-$(date +%Y%m%d-%H%M%S)"
  "grain_train_files=$data/train.jsonl" "grain_eval_files=$data/held_out.jsonl" document_streams=2
  "eval_sets=manual=$data/held_out.jsonl" "eval_tasks=next_word=$data/next_word.jsonl" "$@"
)
python -m maxtext.train "${settings[@]}"
echo "A sample:"
python -m maxtext.generate "${settings[@]}"
