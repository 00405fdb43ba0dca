"""Loads Hugging Face folders with transformers, and saves what it makes of some tokens and a text.

Usage: python torch_logits.py JOB.json, in an environment with torch, transformers and ai2-olmo-core. The job lists
folders, each with its `tokens`, a `text` or null, and where the `result` goes.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from olmo_core.nn.moe.v2.hf.modeling_olmo3moe import Olmo3MoeForCausalLM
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


def run(folder, tokens, text, result):
    olmoe3 = json.loads(Path(folder, "config.json").read_text())["model_type"] == "olmo3moe"
    loader = Olmo3MoeForCausalLM if olmoe3 else transformers.AutoModelForCausalLM
    # Only the eager attention has Gemma's soft cap.
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), (folder, report)
    with torch.no_grad():
        logits = model.eval()(torch.tensor(tokens)).logits.numpy()
    # The export of a Qwen2 with another tokenizer says so.
    loader = transformers.PreTrainedTokenizerFast if model.config.model_type == "qwen2" else transformers.AutoTokenizer
    ids = loader.from_pretrained(folder)(text).input_ids if text else []
    np.savez(result, logits=logits, ids=ids, name=type(model).__name__)


if __name__ == "__main__":
    sys.modules.update(STAND_INS)
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run(**job)
