"""Loads Hugging Face folders with transformers, and saves what it makes of some tokens and a text.

Usage: python torch_logits.py JOB.json, in an environment with torch, transformers and ai2-olmo-core. The job lists
folders, each with its `tokens`, a `text` or null, and the folder for its `result`. That also gets the model as
save_pretrained writes it: under the publisher's names in `saved`, and under transformers' own in `saved_as_held`.
"""

import json
import sys
from importlib import import_module, util
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from torch.nn import functional


# OLMo-core's KDA calls three GPU kernels of flash-linear-attention. These stand in for them, and the test checks them
# against logits that were made with that library's reference functions.
def causal_conv1d(x, weight, **unused):
    padded = functional.pad(x.mT, (weight.shape[-1] - 1, 0))
    return functional.silu(functional.conv1d(padded, weight[:, None], groups=len(weight))).mT.contiguous(), None


def chunk_kda(q, k, v, g, beta, A_log, dt_bias, **unused):
    q, k = (x / (x.square().sum(-1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
    decay = (-A_log.exp()[:, None] * functional.softplus(g + dt_bias.view(g.shape[-2:]))).exp()
    state, outputs = torch.zeros(*k[:, 0].shape, v.shape[-1]), []
    for t in range(q.shape[1]):
        state = state * decay[:, t, ..., None]
        error = v[:, t] - torch.einsum("bhk,bhkv->bhv", k[:, t], state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state) * q.shape[-1] ** -0.5)
    return torch.stack(outputs, 1), None


class GatedNorm(torch.nn.RMSNorm):
    def __init__(self, size, eps, activation):
        super().__init__(size, eps)

    def forward(self, x, gate):
        return super().forward(x) * gate.sigmoid()


STAND_INS = {
    "fla.modules": SimpleNamespace(FusedRMSNormGated=GatedNorm),
    "fla.modules.convolution": SimpleNamespace(causal_conv1d=causal_conv1d),
    "fla.ops.kda": SimpleNamespace(chunk_kda=chunk_kda),
}


def olmoe3_class():
    """Imports OLMo-core's class without the rest of that library, which needs many more packages."""
    (library,) = util.find_spec("olmo_core").submodule_search_locations
    sys.path.append(f"{library}/nn/moe/v2")
    return import_module("hf.modeling_olmo3moe").Olmo3MoeForCausalLM


def run(folder, tokens, text, result):
    olmoe3 = json.loads(Path(folder, "config.json").read_text())["model_type"] == "olmo3moe"
    loader = olmoe3_class() if olmoe3 else transformers.AutoModelForCausalLM
    # Only the eager attention has Gemma's soft cap.
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), (folder, report)
    with torch.no_grad():
        logits = model.eval()(torch.tensor(tokens)).logits.numpy()
    # AutoTokenizer takes Qwen's tokenizer for these, and an export with another says so.
    overruled = model.config.model_type in ("qwen2", "qwen3_5_moe_text")
    loader = transformers.PreTrainedTokenizerFast if overruled else transformers.AutoTokenizer
    ids = loader.from_pretrained(folder)(text).input_ids if text else []
    # A loaded model would be saved in the form of the files that it came from.
    fresh = type(model)(model.config)
    fresh.load_state_dict(model.state_dict())
    fresh.save_pretrained(Path(result, "saved"))
    fresh.save_pretrained(Path(result, "saved_as_held"), save_original_format=False)
    np.savez(Path(result, "torch"), logits=logits, ids=ids, name=type(model).__name__)


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    sys.modules.update(STAND_INS)
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run(**job)
