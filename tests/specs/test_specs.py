import math

import pytest

from maxtext.configs.files import CONFIGS
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.models.weights import declared
from maxtext.specs import counts
from maxtext.specs.hardware import topology
from maxtext.specs.layout import layout
from maxtext.specs.model import model_spec
from maxtext.specs.names import undecayed, weight_names
from maxtext.specs.tuning import tune
from tests.utils.test_helpers import program, tiny_config

# The sizes of the publishers' checkpoints, with a tied table counted once.
PUBLISHED = {
    "llama2-7b": 6_738_415_616,
    "llama2-70b": 68_976_648_192,
    "llama3-8b": 8_030_261_248,
    "llama3-70b": 70_553_706_496,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "llama3.1-405b": 405_853_388_800,
    "mistral-7b": 7_241_732_096,
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
    "gemma2-2b": 2_614_341_888,
    "gemma2-9b": 9_241_705_984,
    "gemma2-27b": 27_227_128_320,
    "olmo3-7b": 7_298_011_136,
    "olmo3-7b-pt": 7_298_011_136,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-235b-a22b": 235_093_634_560,
    "mixtral-8x7b": 46_702_792_704,
    "mixtral-8x22b": 140_620_634_112,
    "olmoe3-30m": 32_323_589,
    "olmo35-tiny": 12_496_341_632,
    "olmo35-small": 72_237_847_936,
    "olmo3-32b": 32_233_522_176,
    "trinity-large": 398_635_286_016,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-14b": 14_770_033_664,
    "smollm3-3b": 3_075_098_624,
    "granite-3.3-8b": 8_170_864_640,
    "olmoe-1b-7b": 6_919_161_856,
    "glm4.5-air": 106_852_251_264,
    "gpt-oss-20b": 20_914_757_184,
    "gpt-oss-120b": 116_829_156_672,
    "qwen3-next-80b-a3b": 79_674_391_296,
    "phi4-14b": 14_659_507_200,
    "olmo-hybrid-7b": 7_430_870_688,
    "granite-4.0-h-small": 32_207_337_984,
    # With the routing biases, which transformers holds as buffers.
    "nemotron3-nano-30b-a3b": 31_577_937_344 + 23 * 128,
    "deepseek3-671b": 671_026_404_352 + 58 * 256,
    "kimi-k2-1t": 1_026_408_209_408 + 60 * 384,
    "kimi-linear-48b-a3b": 49_122_675_072 + 26 * 256,
    "minimax-m2.5": 228_689_748_992 + 62 * 256,
    "glm4.7-flash": 29_943_390_976 + 46 * 64,
    # With those biases and the tables of hash routing. DeepSeek states 284B and 1.6T.
    "deepseek4-284b": 284_334_567_511,
    "deepseek4-1600b": 1_572_999_528_803,
    # Without their vision towers.
    "ministral3-8b": 8_489_553_920,
    "qwen3.5-9b": 8_953_803_264,
    "qwen3.5-35b-a3b": 34_660_610_688,
    "qwen3.5-397b-a17b": 396_346_350_336,
    "qwen3.8-flash-next": 176_943_899_520,
    "gemma3-4b": 3_880_263_168,
    "gemma3-12b": 11_766_034_176,
    "gemma3-27b": 27_009_346_304,
    "gemma4-26b": 25_233_141_760 + 30,  # And each layer's scalar, which transformers holds as a buffer.
    "gemma4-31b": 30_697_345_280 + 60,
    "gemma4-e2b": 4_628_569_344 + 35,
    "gemma4-e4b": 7_463_013_376 + 42,
    "llama4-17b-16e": 107_769_861_120,
    "llama4-17b-128e": 400_711_848_960,
}


@pytest.mark.parametrize("name", sorted(path.stem for path in (CONFIGS / "models").glob("*.yml")))
def test_each_preset_declares_the_weights_that_are_counted(name):
    built = program(initialize([None, f"model_name={name}"]))
    weights = declared(built.model)
    total = sum(math.prod(weight.shape) for weight in weights.values())
    assert total == counts.parameters(built.spec) == PUBLISHED.get(name.removesuffix("-base"), total)
    assert set(weights) == set(weight_names(built.spec))


def test_flops_leave_out_the_masked_half_of_attention():
    flops = counts.flops_per_token(model_spec(initialize([None, "model_name=llama2-7b"])), 8192)
    assert flops.attention / flops.weights == pytest.approx(211.11 / 1299.00, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "active", "flops"),
    [("olmo35-tiny", 794_233_472, 4_358_934_624), ("olmo35-small", 3_780_515_200, 22_809_296_352)],
)
def test_olmo_cores_published_counts(name, active, flops):
    spec = model_spec(initialize([None, f"model_name={name}"]))
    assert (counts.active_parameters(spec), counts.flops_per_token(spec, 8192, "olmo_core").total) == (active, flops)


def test_flops_of_a_window():
    spec = model_spec(tiny_config(attention_pattern="L", sliding_window_size=8))
    band = 32 * 32 / 2 - 24 * 24 / 2
    assert counts.flops_per_token(spec, 32).attention == 2 * 12 * 4 * 8 * band / 32


@pytest.mark.parametrize(
    ("scale", "sizes"), [(2, (2048, 32, 14336, 16)), (4, (4096, 32, 14336, 16)), (16, (4096, 64, 28672, 32))]
)
def test_global_parameter_scale(scale, sizes):
    config = initialize([None, f"global_parameter_scale={scale}"])
    assert (config.emb_dim, config.num_query_heads, config.mlp_dim, config.num_decoder_layers) == sizes


def test_the_decay_mask_uses_maxtext_paths():
    spec = model_spec(tiny_config())
    assert undecayed(spec, ["token_embedder/embedding", "wi_0"]) == {"embedding", "layers.mlp.gate.kernel"}
    assert undecayed(spec, ["post_self_attention"]) == {"layers.pre_mlp_norm.scale"}
    assert undecayed(spec, ["^params.(?!decoder)"]) == {"embedding"}
    assert undecayed(spec, ["^(?!decoder)"]) == {"embedding"}
    assert undecayed(spec, ["^(?!decoder)"], version=1) == undecayed(spec, [".*"])  # By the spelling with the root.
    with pytest.raises(InputError, match="regular expression"):
        undecayed(spec, ["*norm"])


def test_the_layout_gives_what_is_left_to_one_axis():
    found = layout(tiny_config(ici_data_parallelism=2, gradient_accumulation_steps=3), devices=16, slices=2)
    assert (found.sizes["data"], found.sizes["fsdp"], found.global_batch) == (4, 4, 192)
    with pytest.raises(InputError, match=r"ici_fsdp_parallelism=3 must multiply to 4.*\[1, 2, 4\]"):
        layout(tiny_config(ici_fsdp_parallelism=3), devices=4, slices=1)


@pytest.mark.parametrize(
    ("platform", "settings", "kernel"),
    [
        ("cpu", {}, "blocked"),
        ("gpu", {"dtype": "bfloat16"}, "cudnn"),
        ("tpu", {"attn_logits_soft_cap": 50}, "splash"),
        ("gpu", {}, "blocked"),
        ("gpu", {"dtype": "bfloat16", "attn_logits_soft_cap": 50}, "blocked"),
        ("gpu", {"dtype": "bfloat16", "attention": "dot_product"}, "dot_product"),
    ],
)
def test_the_attention_kernel_follows_the_target(platform, settings, kernel):
    config = tiny_config(**settings)
    assert tune(config, model_spec(config), platform).attention == kernel


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"sa_block_q": 384}, "sa_block_q=384 must divide"), ({"sa_block_kv_compute": 1024}, "must divide sa_block_kv=")],
)
def test_splash_tiles_must_divide(settings, message):
    config = tiny_config(max_target_length=2048, **settings)
    with pytest.raises(InputError, match=message):
        tune(config, model_spec(config), "tpu")


@pytest.mark.parametrize(
    ("name", "shape", "devices", "wrap"),
    [
        ("v4-8", (2, 2, 1), 4, (False, False, False)),
        ("v5p-17920", (16, 20, 28), 8960, (True, True, True)),
        ("V6E-128", (8, 16), 128, (False, True, False)),
        ("tpu7x-2", (1, 1, 1), 2, (False, False, False)),
        ("tpu7x-8x8x32", (8, 8, 32), 4096, (True, True, True)),
    ],
)
def test_topologies(name, shape, devices, wrap):
    assert (topology(name).shape, topology(name).devices, topology(name).wrap) == (shape, devices, wrap)


def test_a_kernel_that_is_asked_for_never_falls_back():
    config = tiny_config(attention="cudnn_flash_jax", attn_logits_soft_cap=50)
    with pytest.raises(InputError, match="dtype=bfloat16; attn_logits_soft_cap=0"):
        tune(config, model_spec(config), "gpu")
