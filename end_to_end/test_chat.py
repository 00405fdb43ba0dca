"""Compares tokenized conversations with transformers' apply_chat_template, for SmolLM2-135M-Instruct's tokenizer.

TORCH_PYTHON is the Python of an environment with transformers. CHAT_TEMPLATES, a folder of Jinja files, adds those.
"""

import json
import os
import subprocess
from datetime import date
from pathlib import Path

import numpy as np
import pytest

from tests.utils.sources import loader, read

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = [pytest.mark.needs_torch, pytest.mark.needs_hub(MODEL)]
TEMPLATES = [""]  # The tokenizer's own.
if os.environ.get("CHAT_TEMPLATES"):
    TEMPLATES += sorted(Path(os.environ["CHAT_TEMPLATES"]).glob("*.jinja"))
ANSWERS = ["Four.", "Ça va, merci 🙂\n\n```py\nprint(1)\n```", "<b>No</b> & yes"]
QUESTIONS = ["2 + 2?", "  Comment ça va ?\n", "Four."]
TURNS = [
    {"role": role, "content": content}
    for pair in zip(QUESTIONS, ANSWERS, strict=True)
    for role, content in zip(("user", "assistant"), pair, strict=True)
]
CONVERSATIONS = [TURNS[:2], TURNS, [{"role": "system", "content": "Be brief."}, *TURNS[2:]]]
# AutoTokenizer would drop the splitting of digits that this tokenizer.json asks for.
THEIRS = """
import json, sys, transformers
model, template, conversations = json.load(sys.stdin)
tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
print(json.dumps([tokenizer.apply_chat_template(x, chat_template=template)["input_ids"] for x in conversations]))
"""


@pytest.mark.parametrize("template", TEMPLATES, ids=str)
def test_the_ids_are_those_of_transformers_and_the_targets_are_the_answers(template, tmp_path):
    job = json.dumps([MODEL, template.read_text() if template else None, CONVERSATIONS])
    wanted = subprocess.run([os.environ["TORCH_PYTHON"], "-c", THEIRS], input=job, text=True, capture_output=True)
    assert wanted.returncode == 0, wanted.stderr
    (tmp_path / "chat").write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in CONVERSATIONS))
    settings = {"tokenizer_type": "huggingface", "tokenizer_path": MODEL, "vocab_size": 49152, "packing": False}
    settings |= {"use_sft": True, "sft_train_on_completion_only": True, "chat_template_path": template}
    settings |= {"grain_train_files": tmp_path / "chat", "enable_data_shuffling": False, "max_target_length": 1024}
    settings["chat_template_date"] = date.today().isoformat()
    data = loader(len(CONVERSATIONS), **settings)
    ((batch, _),) = read(data)
    for row, (messages, ids) in enumerate(zip(CONVERSATIONS, json.loads(wanted.stdout), strict=True)):
        real = batch.padding_mask[row]
        if template and real.sum() >= len(ids):  # A stop was added, whose text can merge with the last token.
            ids = ids[:-1]
            real = real & (np.arange(len(real)) < len(ids) - 1)
        assert (batch.inputs[row, real].tolist(), batch.targets[row, real].tolist()) == (ids[:-1], ids[1:])
        targets = batch.targets[row, batch.loss_mask[row]].tolist()
        answers = [message["content"] for message in messages if message["role"] == "assistant"]
        text = data.sources.tokenizer.vocabulary.decode(targets)
        print(repr(text))
        if template:
            assert all(answer in text for answer in answers) and "?" not in text
        else:  # Its turns end in <|im_end|>, whose id is 2.
            assert (text.replace("<|im_end|>", ""), targets.count(2)) == ("".join(answers), len(answers))
