"""Trains Mamba-2 hybrids from scratch with the trainer's other features, and compiles the block for an H100."""

import numpy as np
import pytest

from end_to_end.test_gpu_programs import compiled
from tests.utils.test_helpers import column, text_settings, train

HYBRID = {"decoder_block": "nemotron_h", "base_num_decoder_layers": 4, "attention_pattern": "M-G-"}
HYBRID |= {"feed_forward_pattern": "-E-D", "num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}
HYBRID |= {"mamba_head_dim": 16, "mamba_state_dim": 8, "mamba_num_groups": 2, "mamba_chunk_size": 8}
FEATURES = {
    "bfloat16, Muon and MTP": {"dtype": "bfloat16", "opt_type": "muon", "mtp_num_layers": 1},
    "muP and QK-clip": {"parametrization": "mup", "mup_base_emb_dim": 16, "use_qk_clip": True},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
}


@pytest.mark.on_request("each takes about 15 seconds", except_for=["bfloat16, Muon and MTP"])
@pytest.mark.parametrize("feature", FEATURES)
def test_a_hybrid_learns_from_packed_text(feature, tmp_path):
    rows = train(tmp_path, **HYBRID | FEATURES[feature] | text_settings(tmp_path), steps=12, num_epoch=20)
    losses = column(rows, "learning/lm_loss")
    assert losses[-1] < losses[0] - 0.5


@pytest.mark.on_request("it takes about 30 seconds")
def test_the_reference_implementations_train_the_same_with_biases(tmp_path):
    job = HYBRID | text_settings(tmp_path) | {"mlp_bias": True, "routed_mlp_bias": True, "steps": 3}
    plain = {"mamba_chunk_size": 1, "sparse_matmul": False, "capacity_factor": -1}
    fast, slow = (train(tmp_path / name, **job | more) for name, more in (("fast", {}), ("slow", plain)))
    for name in ("learning/loss", "learning/raw_grad_norm"):
        np.testing.assert_allclose(column(fast, name), column(slow, name), rtol=1e-4)


@pytest.mark.needs_cuda
def test_sixteen_times_the_length_takes_hardly_more_launches(tmp_path):
    """XLA splits each long sum into two kernels, which is all that may change."""
    job = (
        "decoder_block=nemotron_h attention_pattern=M feed_forward_pattern=- base_num_decoder_layers=2 "
        "base_emb_dim=2688 mamba_num_heads=64 mamba_num_groups=8 vocab_size=1024 per_device_batch_size=1 "
        "num_vocab_tiling=1 compile_topology=h100-1"
    )
    short, long = (compiled(tmp_path, f"{job} max_target_length={length}")[0] for length in (2048, 32768))
    assert long["kernel_launches"] <= 1.1 * short["kernel_launches"]
