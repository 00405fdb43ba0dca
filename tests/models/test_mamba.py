"""The settings of Mamba-2 and of its two families."""

import math

import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface import config_json
from maxtext.errors import InputError
from maxtext.specs.model import model_spec
from tests.models.test_families import read
from tests.utils.test_helpers import tiny_config


def test_the_publishers_fields_mean_the_same(tmp_path):
    published = {"hybrid_override_pattern": "MEM*E-", "num_hidden_layers": 6, "time_step_limit": [0.0, math.inf]}
    config = read("nemotron_h", tmp_path, "layers_block_type", **published)
    assert (config.layer_pattern, config.feed_forward_letters) == ("M-MG--", "-E--ED")
    assert model_spec(config) == model_spec(read("nemotron_h", tmp_path))
    config = read("granitemoehybrid", tmp_path, layer_types=["mamba", "attention"] * 2, mamba_d_head="auto")
    assert model_spec(config) == model_spec(read("granitemoehybrid", tmp_path))


def test_the_presets_export_their_publishers_patterns():
    fields = config_json.describe(initialize([None, "model_name=nemotron3-nano-30b-a3b"])).fields
    assert fields["hybrid_override_pattern"] == "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
    fields = config_json.describe(initialize([None, "model_name=granite-4.0-h-small"])).fields
    assert [number for number, kind in enumerate(fields["layer_types"]) if kind == "attention"] == [5, 15, 25, 35]


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("nemotron_h", {"mamba_hidden_act": "relu"}, "mamba_hidden_act=relu"),
        ("nemotron_h", {"layers_block_type": None, "hybrid_override_pattern": "MX"}, "hybrid_override_pattern=X"),
        ("nemotron_h", {"n_groups": 3}, "mamba_num_groups=3 must divide mamba_num_heads=8"),
        ("nemotron_h", {"time_step_limit": [0.2, 0.1]}, "mamba_max_step must not be smaller"),
        ("granitemoehybrid", {"mamba_d_head": 4}, "mamba_d_head=4 must be mamba_expand x hidden_size"),
        ("granitemoehybrid", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("granitemoehybrid", {"num_local_experts": 1}, "num_local_experts=1"),
    ],
)
def test_what_is_not_built_or_disagrees_is_named(family, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(family, tmp_path, **changes)


def test_an_export_names_heads_that_granite_cannot_have():
    config = tiny_config(decoder_block="granite_hybrid", attention_pattern="MG", mamba_num_heads=3, mamba_head_dim=8)
    with pytest.raises(InputError, match=r"GraniteMoeHybridForCausalLM, cannot have mamba_head_dim=8"):
        config_json.describe(config)
