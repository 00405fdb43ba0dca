"""The settings and the published forms of sparse attention. end_to_end/test_sparse_attention.py trains it."""

import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface import config_json
from maxtext.errors import InputError
from maxtext.specs import counts
from maxtext.specs.model import model_spec
from tests.models.test_families import read
from tests.utils.test_helpers import tiny_config


@pytest.mark.parametrize(
    ("preset", "name", "parameters"),
    [  # transformers' counts, and the routing biases, which it holds as buffers.
        ("deepseek3.2-671b", "DeepseekV32", 671_877_929_216 + 58 * 256),
        ("glm5.1-744b", "GlmMoeDsa", 743_911_199_232 + 75 * 256),
        ("glm5.2-744b", "GlmMoeDsa", 743_377_000_704 + 75 * 256),
    ],
)
def test_a_preset_has_its_publishers_size_and_class_and_trains_its_indexer(preset, name, parameters):
    config = initialize([None, f"model_name={preset}"])
    spec = model_spec(config)
    assert counts.parameters(spec) == parameters and spec.indexer_loss.sparse
    assert config_json.describe(config).fields["architectures"] == [f"{name}ForCausalLM"]
    assert model_spec(initialize([None, f"model_name={preset}", "indexer_loss_scaling_factor=0"])).indexer_loss is None


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({}, "FFFF"),
        ({"index_topk_pattern": "FSSF"}, "FSSF"),
        ({"index_topk_pattern": ["full", "shared", "full", "full"]}, "FSFF"),
        ({"index_topk_freq": 2}, "FFSF"),
        ({"index_topk_freq": 3, "index_skip_topk_offset": 1}, "FSSF"),
    ],
)
def test_each_form_of_shared_choices_is_read(fields, pattern, tmp_path):
    assert read("glm_moe_dsa", tmp_path, "indexer_types", **fields).indexer_pattern == pattern


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"attention_type": "global"}, "Set attention_type=mla"),
        ({"q_lora_rank": 0}, "q_lora_rank above 0"),
        ({"indexer_head_dim": 32}, "indexer_head_dim=32 must hold"),
        ({"attn_logits_soft_cap": 30}, "attn_logits_soft_cap"),
        ({"attention_pattern": "LG", "sliding_window_size": 8}, "attention_pattern has L"),
        ({"attention_pattern": "KG", "use_index_share": True}, "no choice to reuse"),
        ({"use_index_share": True, "index_share_pattern": "SF"}, "index_share_pattern"),
        ({"use_qk_clip": True}, "use_qk_clip=true cannot be used with use_indexer"),
        ({"indexer_use_approx_top_k": True}, "indexer_use_approx_top_k"),
    ],
)
def test_what_cannot_be_combined_is_named(settings, message):
    with pytest.raises(InputError, match=message):
        tiny_config(**{"decoder_block": "glm5", "q_lora_rank": 8} | settings)


def test_flops_count_the_chosen_tokens_and_the_indexer():
    sizes = {"qk_nope_head_dim": 6, "qk_rope_head_dim": 4, "v_head_dim": 5, "indexer_n_heads": 3, "indexer_head_dim": 8}
    spec = model_spec(tiny_config(decoder_block="glm5", q_lora_rank=8, indexer_topk=10, **sizes))
    # Of 100 queries, the first ten see five tokens on average. The indexer scores 50 for each, with no backward pass.
    assert counts.flops_per_token(spec, 100).attention == 2 * (6 * 4 * 15 * 9.5 + 2 * 3 * 8 * 50)
