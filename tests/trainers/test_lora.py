"""LoRA against NumPy, and with the other features. end_to_end/test_peft.py compares it with PEFT."""

import json

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from maxtext import average, export, grow, plan, train_compile
from maxtext.checkpoint import manifest
from maxtext.checkpoint.arrays import Arrays
from maxtext.data.batch import assemble
from maxtext.errors import InputError
from maxtext.specs.groups import groups_of
from maxtext.specs.model import model_spec
from maxtext.trainers.pre_train.start import load_params
from tests.checkpoint.test_export import save
from tests.parallel.test_layouts import MODELS, assert_same, drawn, loss_and_gradients
from tests.reference import decoder
from tests.utils.families import tensors
from tests.utils.test_helpers import GOLDENS, TINY, arguments, column, maths, program, tiny_config, train

LORA = {"lora_rank": 3, "lora_alpha": 6}
QUERY, UP = "layers.attention.query.kernel", "layers.mlp.up.kernel"
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16, "routed_bias": True}
EXAMPLES = GOLDENS.parents[1] / "examples"


def random_weights(config, seed=0):
    """Returns weights and adapters of which none has its first value, with the scale of LORA."""
    random, scales = np.random.default_rng(seed), {f"{QUERY}.lora_scale": 2 / 8**0.5}  # Queries carry 1 / sqrt(8).
    return {
        name: np.full(x.shape, scales.get(name, 2), "f4")
        if name.endswith("lora_scale")
        else random.normal(name.endswith(".scale"), 0.1, x.shape).astype("f4")
        for name, x in program(config).weights.items()
    }


def merged(params):
    """Returns W + scale * A @ B for each matrix, in float64."""
    plain = {name: np.float64(x) for name, x in params.items() if ".lora_" not in name}
    for name in plain:
        if f"{name}.lora_a" in params:
            a, b, scale = (np.float64(params[f"{name}.lora_{part}"]) for part in ("a", "b", "scale"))
            plain[name] += np.einsum("l,l...ir,l...ro->l...io", scale[:, 0], a, b)
    return plain


def assert_close(found, wanted):
    assert found.keys() == wanted.keys()
    for name in wanted:
        np.testing.assert_allclose(found[name], wanted[name], atol=1e-6, err_msg=name)


def stored(step):
    arrays = Arrays(step)
    return {name: arrays.read(arrays.open(name))[0] for name in arrays.names}


def under(prefix, arrays):
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def test_a_step_of_sgd_follows_numpys_gradient_and_moves_only_the_adapters():
    sgd = {"opt_type": "sgd", "learning_rate": 1, "lr_schedule_type": "constant", "warmup_steps": 0}
    sizes = {"per_device_batch_size": 1, "gradient_accumulation_steps": 2, "gradient_clipping_threshold": 0}
    config = tiny_config(**LORA, **sgd, **sizes, scan_layers=True)
    built, before, random = program(config), random_weights(config), np.random.default_rng(1)
    documents = [random.integers(264, size=size) for size in (9, 5)]
    batch = built.place(assemble([[each] for each in documents], 2, 32, config.packed))
    state = built.initial_state(jax.device_put(before, built.shardings.params))
    state, sums = built.compile(built.trace_train_step().lower())(state, batch)

    def loss(params):
        return np.concatenate([decoder.token_losses(config, merged(params), each) for each in documents]).mean()

    assert sums["cross_entropy"] / sums["divisor"] == pytest.approx(loss(before), 1e-5)
    for name, after in jax.device_get(state.params).items():
        if not name.endswith(("lora_a", "lora_b")):
            assert after.tobytes() == before[name].tobytes(), name
            continue
        direction = 1e-5 * random.normal(size=after.shape)
        slope = (loss(before | {name: before[name] + direction}) - loss(before | {name: before[name] - direction})) / 2
        assert ((before[name] - after) * direction).sum() == pytest.approx(slope, 5e-3), name


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A checkpoint of a model with experts and adapters, and its weights."""
    config = tiny_config(**LORA, **EXPERTS, tokenizer_type="bytes")
    params = random_weights(config)
    return save(tmp_path_factory.mktemp("lora"), config, params), params


def test_export_merges_the_adapters_or_leaves_them_out(adapted, tmp_path):
    run, params = adapted
    export.main([None, run, tmp_path / "merged", "--plain", "--shard-size=4kB"])
    assert_close(tensors(tmp_path / "merged"), merged(params))
    export.main([None, run, tmp_path / "base", "--plain", "--adapters=none"])
    assert_close(tensors(tmp_path / "base"), {name: x for name, x in params.items() if ".lora_" not in name})


def test_an_export_for_peft_has_the_folded_scale_of_the_queries_taken_out(tmp_path):
    config = tiny_config(**LORA, tokenizer_type="bytes", lora_module_path="[query,wi_1]")
    params = random_weights(config)
    words = [None, save(tmp_path / "run", config, params), tmp_path / "out", "--adapters=peft"]
    with pytest.raises(InputError, match="Remove --shard-size"):
        export.main([*words, "--shard-size=1MB"])
    export.main(words)
    found = load_file(tmp_path / "out/adapter_model.safetensors")
    wanted = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{part.upper()}.weight": params[f"{name}.lora_{part}"][
            layer
        ].T
        for name, module in ((QUERY, "self_attn.q_proj"), (UP, "mlp.up_proj"))
        for layer in (0, 1)
        for part in "ab"
    }
    assert_close(found, wanted)
    described = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert (described["r"], described["lora_alpha"], described["peft_type"]) == (3, 6, "LORA")
    for key in ("load_parameters_path", "model_name", "distill_teacher_path"):
        with pytest.raises(InputError, match="holds PEFT's adapters without their model"):
            train(tmp_path / "next", **{key: tmp_path / "out"})


def test_weights_that_the_base_lacks_are_not_frozen_in_silence(adapted, tmp_path, capsys):
    run, _ = adapted
    with pytest.raises(InputError, match=r"would freeze such layers at random values\. Set mtp_num_layers=0"):
        load_params(program(tiny_config(**EXPERTS, **LORA, mtp_num_layers=1)), str(run))
    export.main([None, run, tmp_path / "merged", "--plain"])
    larger = tiny_config(**EXPERTS, **LORA, vocab_size=272, override_model_config=True)
    load_params(program(larger), str(tmp_path / "merged"))
    assert "the ids from 264 on cannot be learned" in capsys.readouterr().err


def test_a_later_job_goes_on_with_the_same_adapters_and_merges_any_others(adapted):
    run, params = adapted

    def loaded(**settings):
        return jax.device_get(load_params(program(tiny_config(**EXPERTS, **settings)), str(run)))

    assert_close(loaded(**LORA), params)
    assert_close(loaded(), merged(params))
    unfolded = merged(params) | {QUERY: merged(params)[QUERY] * 8**0.5}
    assert_close(merged(loaded(**LORA, fold_query_scale=False)), unfolded)
    other = loaded(lora_rank=2, lora_module_path="query")
    assert_close(merged(other), merged(params))
    assert {name for name in other if ".lora_" in name} == {f"{QUERY}.lora_{part}" for part in ("a", "b", "scale")}
    assert not other[f"{QUERY}.lora_b"].any() and 0.9 < np.abs(other[f"{QUERY}.lora_a"]).max() * 32**0.5 <= 1
    np.testing.assert_allclose(other[f"{QUERY}.lora_scale"], 8**-0.5)


def test_average_takes_the_mean_of_the_merged_weights(adapted, tmp_path):
    run, params = adapted
    config = tiny_config(**LORA, **EXPERTS, tokenizer_type="bytes")
    other = params | {name: x for name, x in random_weights(config, 1).items() if ".lora_" in name}
    average.main([None, tmp_path / "mean", run, save(tmp_path / "other", config, other)])
    wanted = {name: (x + merged(other)[name]) / 2 for name, x in merged(params).items()}
    assert_close(under("params.", stored(tmp_path / "mean/checkpoints/0")), wanted)
    with pytest.raises(InputError, match="has no LoRA adapters"):
        export.main([None, tmp_path / "mean", tmp_path / "out", "--adapters=peft"])


def test_grow_merges_the_adapters(adapted, tmp_path):
    run, params = adapted
    grow.main([None, run, tmp_path / "grown", "--keep-layers=1"])
    wanted = {name: x[1:] if name.startswith("layers.") else x for name, x in merged(params).items()}
    assert_close(under("params.", stored(tmp_path / "grown/checkpoints/0")), wanted)
    assert manifest.read(tmp_path / "grown/checkpoints/0").config.lora_rank == 0


def test_an_adapter_is_in_the_groups_of_its_matrix():
    config = tiny_config(**LORA, adamw_mask="query", learning_rate_multipliers="{wi_1: 4}")
    groups = groups_of(config, model_spec(config))
    assert f"{QUERY}.lora_a" in groups.undecayed and f"{UP}.lora_a" not in groups.undecayed
    assert (groups.rate(f"{UP}.lora_b"), groups.rate(f"{QUERY}.lora_b")) == (4, 1)


def test_plan_counts_state_for_the_adapters_alone(tmp_path):
    job = (
        TINY | LORA | {"compile_topology": "h100-8", "weight_dtype": "bfloat16", "report_file": tmp_path / "plan.json"}
    )
    plan.main([None, *arguments(**job)])
    report = json.loads(job["report_file"].read_text())
    # In each of 2 layers: the query and the output, the key and the value, and the MLP's three. 8 devices share them.
    adapters = 2 * 3 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48)) / 8
    assert report["memory"]["optimizer_gb"] * 1e9 == pytest.approx(8 * adapters)
    assert report["memory"]["weights_gb"] * 1e9 == pytest.approx(2 * report["parameters"] / 8 + 4 * adapters)
    assert report["memory"]["gradients_gb"] * 1e9 <= 4 * adapters


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "would start from random ones. Set load_parameters_path"),
        ({"lora_module_path": "[query,q_proj]"}, "lora_module_path: 'q_proj' matches no weight. The paths are"),
        ({"lora_module_path": "norm"}, "'norm' matches no projection and no expert"),
        ({"lora_alpha": 0}, "lora_alpha=0 would leave"),
        ({"enable_diloco": True}, "lora_rank=3 cannot be used with enable_diloco"),
        ({"use_qk_clip": True}, "lora_rank=3 cannot be used with use_qk_clip"),
        ({"trainable_parameters_mask": "norm"}, "lora_rank=3 cannot be used with trainable_parameters_mask"),
        ({"parametrization": "mup", "mup_base_emb_dim": 16}, "lora_rank=3 cannot be used with parametrization=mup"),
        ({"lora.lora_rank": 8}, "LoRA has the keys lora_rank, lora_alpha and lora_module_path"),
    ],
)
def test_mistakes_are_named(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, **LORA | settings)


@pytest.mark.slow
@pytest.mark.on_request("each case compiles two models", except_for=["experts"])
@pytest.mark.parametrize(
    "more",
    [
        pytest.param(EXPERTS | {"opt_type": "muon", "ema_decay": 0.5, "routed_bias_update_rate": 0.1}, id="experts"),
        pytest.param({"weight_dtype": "bfloat16", "dtype": "bfloat16", "quantization": "int8"}, id="int8"),
        pytest.param({"opt_type": "schedule_free_adamw", "skip_step_on_spikes": True, "mtp_num_layers": 1}, id="mtp"),
    ],
)
def test_a_run_starts_at_the_base_model_keeps_its_bits_and_resumes(more, tmp_path):
    config = tiny_config(**more)
    base = {name: x.astype(program(config).weights[name].dtype) for name, x in random_weights(config).items()}
    job = more | {"steps": 4, "checkpoint_period": 1, "load_parameters_path": save(tmp_path / "base", config, base)}
    (first,) = train(tmp_path / "full", **job | {"steps": 1, "enable_checkpointing": False})
    rows = train(tmp_path / "lora", **job, **LORA)
    assert rows[0]["learning/loss"] == pytest.approx(first["learning/loss"], 1e-6)
    steps = tmp_path / "lora/run/checkpoints"
    last = stored(steps / "3")
    assert all(last[f"params.{name}"].tobytes() == x.tobytes() for name, x in base.items())
    assert all(x.any() for name, x in last.items() if name.endswith("lora_b"))
    state = [name for name in under("opt_state.", last) if "layers." in name or "embedding" in name]
    assert state and all(name.endswith(("lora_a", "lora_b")) for name in state)

    branch = job | LORA | {"load_parameters_path": "", "load_full_state_path": steps / "1"}
    assert maths(train(tmp_path / "again", **branch)) == maths(rows[2:])
    later = job | LORA | {"load_parameters_path": steps / "3", "load_optimizer_state": True}
    with pytest.raises(InputError, match=r"needs the optimizer of .* which has lora_rank=3 \(here 0\)"):
        train(tmp_path / "later", **later | {"lora_rank": 0})
    for change in ({"lora_alpha": 3}, {"lora_rank": 0}, {"lora_module_path": "query"}):
        with pytest.raises(InputError, match=f"Cannot resume .* which has {next(iter(change))}=.*load_parameters_path"):
            train(tmp_path / "other", **branch | change)


@pytest.mark.slow
@pytest.mark.on_request("it compiles three runs")
def test_a_lora_run_teaches_and_hands_on_its_optimizer(tmp_path):
    config = tiny_config(**LORA)
    params = random_weights(config)
    run = save(tmp_path / "adapted", config, params)
    job = LORA | {"load_parameters_path": run, "steps": 2, "lr_schedule_type": "constant", "warmup_steps": 0}
    # The student starts as its teacher, so the divergence is 0 only if both have the adapters.
    rows = train(tmp_path / "student", **job, distill_teacher_path=run, distill_alpha=1)
    assert abs(rows[0]["learning/loss"]) < 1e-5 < rows[0]["learning/lm_loss"]

    job |= {"load_parameters_path": tmp_path / "student/run", "steps": 1, "learning_rate": 0}
    train(tmp_path / "later", **job, load_optimizer_state=True)
    before, after = stored(tmp_path / "student/run/checkpoints/1"), stored(tmp_path / "later/run/checkpoints/0")
    assert_close(under("params.", after), under("params.", before))
    assert (before["opt_state.0.count"], after["opt_state.0.count"]) == (2, 3)


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.on_request("each case compiles for eight devices", except_for=["6"])
@pytest.mark.parametrize("seed", range(8))
def test_no_layout_changes_a_gradient(seed, eight_devices):
    name, layout = drawn(seed)
    found = eight_devices(loss_and_gradients, MODELS[name] | LORA | layout, 8)
    assert_same(found, loss_and_gradients(MODELS[name] | LORA | {"scan_layers": False}, 1))
    assert all(name.endswith(("lora_a", "lora_b")) for name in found[0])


@pytest.mark.slow
@pytest.mark.on_request("it compiles one more model")
def test_a_plug_ins_projections_have_adapters(tmp_path):
    job = {"plugins": EXAMPLES / "gated_convolution/plugin.py", "attention_pattern": "CG"}
    config = tiny_config(**job)
    base = save(tmp_path / "base", config, random_weights(config))
    rows = train(tmp_path, **job, **LORA, steps=3, lora_module_path="gated_convolution", load_parameters_path=base)
    factors = under("params.", stored(tmp_path / "run/checkpoints/2"))
    factors = {name: x for name, x in factors.items() if name.endswith("lora_b")}
    assert factors and all("gated_convolution" in name and x.any() for name, x in factors.items())
    assert np.isfinite(column(rows, "learning/loss")).all()


@pytest.mark.slow
@pytest.mark.parametrize("model", [{}, EXPERTS | {"base_moe_mlp_dim": 256}], ids=["dense", "experts"])
def test_the_compiled_step_holds_no_gradient_of_the_model(model, tmp_path):
    sizes = {"base_emb_dim": 256, "base_mlp_dim": 1024, "base_num_decoder_layers": 32, "scan_layers": True}
    job = TINY | LORA | sizes | model | {"per_device_batch_size": 1, "gradient_accumulation_steps": 2}
    job |= {"hardware": "cpu", "remat_policy": "full"}
    train_compile.main([None, *arguments(**job, report_file=tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["peak_bytes_per_device"] < 1.5 * 4 * report["parameters"]
    assert report["optimizer_bytes_per_device"] < 0.1 * 4 * report["parameters"]
