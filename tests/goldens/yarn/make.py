"""Writes the logits that transformers gives for the olmo3 replay weights under YaRN. Needs torch and transformers.

The files beside it came from torch 2.13.0 and transformers 5.17.0. config.json has the older form.
"""

import json
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

here = Path(__file__).parent
case = here.parent / "replay" / "olmo3"
fields = json.loads((case / "hf" / "config.json").read_text())
del fields["rope_parameters"]
fields["rope_theta"] = 500000
fields["rope_scaling"] = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
fields["max_position_embeddings"] = 2048
(here / "config.json").write_text(json.dumps(fields, indent=1) + "\n")

config = AutoConfig.from_pretrained(here)
model = AutoModelForCausalLM.from_pretrained(case / "hf", config=config, attn_implementation="eager")
tokens = np.fromfile(case / "tokens.npy", "<u2")[:64].astype(np.int64)
with torch.no_grad():
    np.save(here / "logits.npy", model(torch.from_numpy(tokens)[None]).logits.numpy())
