import pytest

from maxtext.configs.files import CONFIGS, load
from maxtext.configs.pyconfig import initialize
from maxtext.specs.balancing import balancing, is_unbalanced
from maxtext.specs.layout import layout

ROUTED = sorted(path.stem for path in (CONFIGS / "models").glob("*.yml") if "num_experts" in load(path))


def settings(words):
    config = initialize([None, *words.split()])
    return config.load_balance_loss_weight, config.load_balance_form, config.routed_bias_update_rate


def test_every_expert_preset_is_balanced_and_constrains_no_batch():
    assert len(ROUTED) >= 26
    for name in ROUTED:
        config = initialize([None, f"model_name={name}", "gradient_accumulation_steps=3", "per_device_batch_size=1"])
        assert not is_unbalanced(config), name
        assert balancing(config, layout(config, 8, 1)).sequences_at_once == 1, name


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        ("model_name=deepseek3-671b", (0.0001, "deepseek", 0.001)),
        ("model_name=mixtral-8x7b", (0.02, "switch", 0)),
        ("model_name=qwen3-235b-a22b conventions=huggingface", (0.001, "switch", 0)),
        ("model_name=deepseek3-671b routed_bias_update_rate=0", (0.0001, "deepseek", 0)),
        ("model_name=deepseek3-671b load_balance_loss_weight=0.01", (0.01, "maxtext", 0.001)),  # As in MaxText.
        (
            "model_name=deepseek3-671b load_balance_loss_weight=0.01 load_balance_form=deepseek",
            (0.01, "deepseek", 0.001),
        ),
        ("model_name=olmo35-tiny conventions=olmo_core load_balance_loss_weight=0.02", (0.02, "olmo_global", 0)),
        ("model_name=deepseek3-671b balancing_recipe=none", (0, "maxtext", 0)),
        ("model_name=gemma4-26b balancing_recipe=mixtral_8x7b", (0.02, "switch", 0)),
        ("num_experts=8", (0, "maxtext", 0)),
    ],
)
def test_a_recipe_gives_defaults_that_need_no_override(words, wanted):
    assert settings(words) == wanted
