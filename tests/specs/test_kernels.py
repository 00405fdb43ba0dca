from dataclasses import replace

import numpy as np
import pytest

from maxtext.configs.files import CONFIGS
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.layers.moe.kernels import node_reach
from maxtext.specs.hardware import chips
from maxtext.specs.layout import layout
from maxtext.specs.model import model_spec
from maxtext.specs.tuning import tune

MOE = "model_name=qwen3-30b-a3b ici_expert_parallelism=8"


def tuned(chip, settings, has_tokamax=True, devices=8, nodes=1):
    config, known = initialize([None, *settings.split(), "per_device_batch_size=1"]), chips().get(chip)
    platform = known.platform if known else chip
    mesh = layout(config, devices * nodes, nodes)
    return tune(config, model_spec(config), platform, layout=mesh, chip=known, has_tokamax=has_tokamax)


@pytest.mark.parametrize("chip", ["h100", "b200"])
def test_every_preset_has_fused_kernels(chip):
    for path in (CONFIGS / "models").glob("*.yml"):
        tuning = tuned(chip, f"model_name={path.stem}")
        if path.stem.startswith("deepseek4"):  # Tokamax's GPU kernel cannot compute compressed attention.
            assert (tuning.attention, tuning.kernel("attention")) == ("", "compressed")
        else:
            assert tuning.attention == "tokamax", path.stem
        assert tuning.experts in (None, "tokamax"), path.stem


@pytest.mark.parametrize(
    ("chip", "settings", "chosen"),
    [
        ("h100", MOE, ("tokamax", "tokamax", "ragged")),
        ("h100", f"{MOE} quantization=fp8_full", ("tokamax", "large tiles", "ragged")),
        ("h100", f"{MOE} dtype=float32 use_ragged_all_to_all=false", ("blocked", "large tiles", "padded")),
        ("h100", f"{MOE} attention=cudnn_flash_jax use_tokamax_gmm=false", ("cudnn", "large tiles", "ragged")),
        ("a100-80gb", MOE, ("cudnn", "large tiles", "ragged")),
        ("gpu", f"{MOE} attention=tokamax use_tokamax_gmm=true", ("tokamax", "tokamax", "ragged")),
        ("v5p", MOE, ("splash", "megablox", "ragged")),
        ("v4", MOE, ("splash", "megablox", "padded")),
        ("cpu", MOE, ("blocked", "small tiles", "padded")),
    ],
)
def test_the_choice_follows_the_device_and_the_settings(chip, settings, chosen):
    tuning = tuned(chip, settings)
    assert (tuning.attention, tuning.experts, tuning.exchange) == chosen


@pytest.mark.parametrize(
    ("chip", "within", "across", "chosen"),
    [
        ("h100", 8, 4, ("ragged", 4)),
        ("h100", 1, 4, ("padded", 4)),
        ("v5p", 8, 2, ("ragged", 2)),
        ("gb200", 4, 16, ("ragged", 1)),  # One rack.
        ("gb200", 4, 32, ("ragged", 2)),
    ],
)
def test_a_ragged_exchange_stays_within_the_fast_links(chip, within, across, chosen):
    mesh = f"ici_expert_parallelism={within} dcn_expert_parallelism={across} use_ragged_all_to_all=true"
    tuning = tuned(chip, f"model_name=qwen3-30b-a3b {mesh}", devices=max(within, 4), nodes=across)
    assert (tuning.exchange, tuning.expert_nodes) == chosen
    assert ("without effect here: use_ragged_all_to_all" in str(tuning)) == (within == 1)


@pytest.mark.parametrize(("groups", "nodes"), [(None, 4), (None, 16), ((8, 4), 8), ((8, 2), 4), ((4, 1), 8)])
def test_the_share_of_tokens_that_reach_a_node_is_that_of_random_choices(groups, nodes):
    moe = replace(model_spec(initialize([None, "model_name=qwen3-30b-a3b"])).moe, groups=groups)
    random, (count, allowed) = np.random.default_rng(0), groups or (1, 1)
    is_allowed = random.random((4000, count)).argsort() < allowed
    choices = (random.random((4000, 128)) + is_allowed.repeat(128 // count, 1)).argsort()[:, -8:]
    drawn = np.mean([(choices // (128 // nodes) == node).any(1) for node in range(nodes)])
    assert drawn - 0.01 < node_reach(moe, nodes) < drawn + (0.13 if groups else 0.01)


def test_a_run_says_what_it_lacks_and_what_it_leaves_unused():
    assert tuned("h100", MOE, has_tokamax=False).attention == "cudnn"
    assert "Install the cuda extra" in str(tuned("h100", MOE, has_tokamax=False))
    assert "without effect here: use_tokamax_gmm" in str(tuned("v5p", f"{MOE} use_tokamax_gmm=true"))
    assert "fp8_full routed experts" in str(tuned("b200", f"{MOE} quantization=te_mxfp8"))


@pytest.mark.parametrize(
    ("chip", "settings", "message"),
    [
        ("cpu", "attention=tokamax", "attention=tokamax needs a GPU. Use attention=autoselected"),
        ("h100", "attention=tokamax head_dim=512", "heads of at most 256"),
        (
            "h100",
            "num_experts=4 base_moe_mlp_dim=100 use_tokamax_gmm=true",
            "multiples of 64. Use use_tokamax_gmm=auto",
        ),
        ("cpu", f"{MOE} use_ragged_all_to_all=true", "needs an accelerator"),
    ],
)
def test_a_kernel_that_cannot_run_is_refused(chip, settings, message):
    with pytest.raises(InputError, match=message):
        tuned(chip, settings)
