"""Loads exported adapters with PEFT, and saves what it computes with them.

Usage: python torch_peft.py JOB.json, in the environment of torch_logits.py with peft. The job lists folders, each with
its `tokens`. A folder has the exports `none`, `peft` and `merge`. With `training`, it also has `first`: the adapters
from which to train on those tokens.
"""

import json
import sys
import warnings
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from torch_logits import STAND_INS, olmoe3_class


def load(folder):
    olmoe3 = json.loads(Path(folder, "config.json").read_text())["model_type"] == "olmo3moe"
    loader = olmoe3_class() if olmoe3 else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def adapted(folder, adapters, **options):
    return peft.PeftModel.from_pretrained(load(Path(folder, "none")), str(Path(folder, adapters)), **options)


def trained_losses(folder, batches, rate, decay):
    """Trains with AdamW. Where our adapters were joined, the blocks of B between them must stay at zero."""
    model, last = adapted(folder, "first", is_trainable=True), dict(adapted(folder, "peft").named_parameters())
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer, losses = torch.optim.AdamW(weights.values(), rate, (0.9, 0.95), 1e-8, decay), []
    for batch in batches:
        loss = model(batch, labels=batch).loss
        optimizer.zero_grad()
        loss.backward()
        for name, weight in weights.items():
            weight.grad *= last[name] != 0
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        return {"losses": losses, "trained": model(batches[0]).logits.numpy()}


def run(folder, tokens, training=None):
    tokens, found = torch.tensor(tokens), {}
    if training:
        found, tokens = trained_losses(folder, tokens, **training), tokens[0]
    models = {"none": load(Path(folder, "none")), "merge": load(Path(folder, "merge")), "peft": adapted(folder, "peft")}
    with torch.no_grad():
        found |= {name: model(tokens).logits.numpy() for name, model in models.items()}
    theirs, ours = models["peft"].merge_and_unload().state_dict(), models["merge"].state_dict()
    found["gap"] = max((theirs[name] - ours[name]).abs().max().item() for name in ours)
    np.savez(Path(folder, "torch"), **found)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    warnings.filterwarnings("error", ".*missing adapter keys")
    sys.modules.update(STAND_INS)
    for job in json.loads(Path(sys.argv[1]).read_text()):
        try:
            run(**job)
        except Exception as error:  # The test of this case reports it.
            Path(job["folder"], "error").write_text(repr(error))
