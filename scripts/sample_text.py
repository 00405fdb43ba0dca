"""Writes some English that every machine has, from Python's own manual: FOLDER/train.jsonl and held_out.jsonl."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
lines = [json.dumps({"text": text}) + "\n" for text in dict.fromkeys(paragraphs) if len(text) > 80]
for name, held_out in (("train", False), ("held_out", True)):
    (folder / f"{name}.jsonl").write_text("".join(x for n, x in enumerate(lines) if (n % 20 == 0) == held_out))
