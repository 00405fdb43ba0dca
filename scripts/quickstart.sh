#!/usr/bin/env bash
# Trains a small model on Python's own documentation, then samples from it. Arguments are key=value settings.
set -euo pipefail
source "$(dirname "$0")/venv.sh"
install ""

data=maxtext_output/quickstart-data
mkdir -p "$data"
python - "$data" <<'PYTHON'
import json, sys
from pydoc_data.topics import topics

paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
lines = [json.dumps({"text": text}) + "\n" for text in dict.fromkeys(paragraphs) if len(text) > 80]
for name, held_out in (("train", False), ("held_out", True)):
    with open(f"{sys.argv[1]}/{name}.jsonl", "w") as file:
        file.writelines(line for number, line in enumerate(lines) if (number % 20 == 0) == held_out)
PYTHON

settings=(
  "$root/configs/runs/quickstart.yml" "run_name=quickstart-$(date +%Y%m%d-%H%M%S)"
  "grain_train_files=$data/train.jsonl" "grain_eval_files=$data/held_out.jsonl" "$@"
)
python -m maxtext.train "${settings[@]}"
echo "A sample:"
python -m maxtext.generate "${settings[@]}"
