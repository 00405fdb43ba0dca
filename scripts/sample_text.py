"""Writes some English that every machine has, from Python's own manual.

FOLDER gets train.jsonl, held_out.jsonl, and a task that asks for the next word of held-out text: next_word.jsonl.
FOLDER/manual gets the manual's topics as plain text files.
"""

import json
import random
import sys
from pathlib import Path
from pydoc_data.topics import topics

folder = Path(sys.argv[1])
(folder / "manual").mkdir(parents=True, exist_ok=True)
for name, topic in topics.items():
    (folder / "manual" / f"{name}.txt").write_text(topic, encoding="utf-8")
paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
lines = [json.dumps({"text": text}) + "\n" for text in dict.fromkeys(paragraphs) if len(text) > 80]
for name, held_out in (("train", False), ("held_out", True)):
    (folder / f"{name}.jsonl").write_text("".join(x for n, x in enumerate(lines) if (n % 20 == 0) == held_out))

# The wrong choices are held-out words of the same length, drawn as often as they occur. So only the context helps.
held_out_words = [json.loads(line)["text"].split() for line in lines[::20]]
known = [word for words in held_out_words for word in words if word.isalpha() and word.islower()]
draw, items = random.Random(0), []
for words in held_out_words:
    for cut in range(4, len(words), 4):
        others = [word for word in known if len(word) == len(words[cut]) and word != words[cut]]
        if words[cut] in known and len(set(others)) >= 3:
            wrong = list(dict.fromkeys(draw.sample(others, len(others))))[:3]
            choices = draw.sample([words[cut], *wrong], 4)
            context = " ".join(words[cut - 4 : cut]).encode()[-60:].decode(errors="ignore")
            items.append({"context": context, "choices": choices, "answer": choices.index(words[cut])})
(folder / "next_word.jsonl").write_text("".join(json.dumps(item) + "\n" for item in items[:300]))
