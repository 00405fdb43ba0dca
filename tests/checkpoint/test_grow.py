import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from maxtext import eval as evaluate
from maxtext import export, grow
from maxtext.checkpoint import manifest, restoring
from maxtext.checkpoint.arrays import Arrays
from maxtext.checkpoint.weights_only import ArrayWriter, write_step
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.specs.model import model_spec
from maxtext.storage.lease import Lease
from maxtext.tools.grow import writing
from maxtext.tools.grow.recipes import shapes_of
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.start import load_params
from tests.models.test_transformer import logits
from tests.reference import decoder
from tests.utils import families
from tests.utils.test_helpers import GOLDENS, arguments, program, text_settings, tiny_config, train

TOKENS = np.random.default_rng(0).integers(264, size=(1, 24))
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
POST_NORM = {"use_post_attn_norm": True, "use_post_ffw_norm": True}


def saved(folder, **settings):
    """Writes a run in which every weight is random, norms and biases too, in chunks that divide no array evenly."""
    config, random = tiny_config(**settings), np.random.default_rng(1)

    def write(shape, place):
        target = ArrayWriter(place, shape, [size // 2 + 1 for size in shape])
        target.write([slice(0, size) for size in shape], random.normal(0, 0.3, shape))
        return target.checksum

    lease, each = Lease(folder), {name: partial(write, shape) for name, shape in shapes_of(model_spec(config)).items()}
    write_step(lease, 3, manifest.describe(config, {}, 1), {}, [], each)
    lease.remove()
    return folder


def grown(source, out, *words, **settings):
    grow.main([None, source, out, *words, *arguments(**settings)])
    return out


def weights(run):
    arrays = Arrays(manifest.find(run))
    return {name: arrays.read(arrays.open(full))[0] for name, full in restoring.weight_arrays(arrays).items()}


def logits_of(run, tokens=TOKENS):
    built = program(manifest.read(manifest.find(run)).config.updated({"dtype": "float32"}))
    return logits(built, load_params(built, str(run)), tokens)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(writing, "BLOCK_ELEMENTS", 1500)


def test_experts_and_layers_give_numpys_logits_of_the_dense_model(tmp_path, small_blocks):
    style = POST_NORM | {"norm_gain_offset": 1, "attention_pattern": "LG", "sliding_window_size": 5}
    source = saved(tmp_path / "dense", **style)
    larger = grown(source, tmp_path / "out", **EXPERTS, base_num_decoder_layers=5, routed_scaling_factor=2.5)
    wanted = decoder.logits(tiny_config(**style), weights(source), TOKENS[0])
    np.testing.assert_allclose(logits_of(larger)[0], wanted, atol=5e-5)
    assert weights(larger)["layers.moe.experts.up_kernel"].shape == (5, 4, 32, 48)


DEEPER = {"base_num_decoder_layers": 4}
DOUBLED = {"num_experts": 8, "num_experts_per_tok": 4}
BIASES = {"mlp_bias": True, "attention_bias": True}
ON_INPUT = {"routed_weights_on_input": True, "routed_score_func": "sigmoid", "norm_topk_prob": False}
STYLES = {
    "biases, top-1 and muP": (
        BIASES | {"parametrization": "mup", "mup_base_emb_dim": 16},
        DEEPER | {"num_experts": 3, "norm_topk_prob": False},
    ),
    "more experts": (
        EXPERTS | {"routed_bias": True, "shared_experts": 1},
        {"num_experts": 12, "num_experts_per_tok": 6},
    ),
    "post-norm": (POST_NORM | {"use_pre_norm": False}, DEEPER | EXPERTS),
    "weights on the input": (BIASES, EXPERTS | ON_INPUT),
    "a silent shared expert": ({}, DEEPER | EXPERTS | {"shared_experts": 1, "first_num_dense_layers": 1}),
    "narrow experts": (
        BIASES,
        DEEPER
        | EXPERTS
        | {"base_moe_mlp_dim": 8, "moe_latent_dim": 16, "shared_experts": 1, "base_shared_mlp_dim": 48}
        | {"shared_expert_gate": True},
    ),
    "hash routing": ({}, EXPERTS | {"first_num_hash_layers": 1, "router_type": "normed"}),
    "layers of one part": ({"attention_pattern": "G-", "feed_forward_pattern": "-D"}, DEEPER | EXPERTS),
    "multi-token prediction": ({"mtp_num_layers": 1}, DEEPER | EXPERTS),
    "more sigmoid experts": (EXPERTS | BIASES | ON_INPUT, DOUBLED | DEEPER),
    "more scaled experts": (EXPERTS | {"norm_topk_prob": False, "routed_scaling_factor": "auto"}, DOUBLED),
    "gated residual streams": ({"hc_count": 2, "hc_lowrank": 4}, DEEPER),
    "shared keys": ({"num_kv_shared_layers": 1}, DEEPER),
}


@pytest.mark.slow
@pytest.mark.on_request("each compiles two models", except_for=list(STYLES)[:2])
@pytest.mark.parametrize("style", STYLES)
def test_the_function_is_kept(style, tmp_path, small_blocks):
    source = saved(tmp_path / "source", **STYLES[style][0])
    larger = grown(source, tmp_path / "out", **STYLES[style][1])
    np.testing.assert_allclose(logits_of(larger), logits_of(source), atol=2e-4)


REFUSED = {"deepseek_v4": "hyper_connections|mhc", "gemma4_edge": "per_layer_embedding.table depends on the layers"}


@pytest.mark.slow
@pytest.mark.on_request("each compiles a model", except_for=["olmo_hybrid", "gemma4_edge"])
@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_grown_hugging_face_model_gives_pytorchs_logits(family, tmp_path, small_blocks):
    case = families.FOLDER / family
    config = initialize([None, f"model_name={case / 'hf'}"])
    changes = {"base_num_decoder_layers": 2 * config.num_decoder_layers}
    if config.num_experts == 1 and not config.moe_beside_mlp:
        changes |= EXPERTS
    if family in REFUSED:
        with pytest.raises(InputError, match=REFUSED[family]):
            grown(case / "hf", tmp_path / "out", **changes)
        return
    wanted = np.load(case / "logits.npy")[:1]
    tokens = np.fromfile(case / "tokens.npy", "<u2")[None, : wanted.shape[1]].astype(np.int32)
    np.testing.assert_allclose(logits_of(grown(case / "hf", tmp_path / "out", **changes), tokens), wanted, atol=2e-4)


def distances(copies):
    return [np.abs(one - other).max() for number, one in enumerate(copies) for other in copies[:number]]


@pytest.mark.slow
@pytest.mark.on_request("each trains a model", except_for=["top-1"])
@pytest.mark.parametrize(
    ("style", "changes"),
    [
        pytest.param({}, {"num_experts": 3, "norm_topk_prob": False}, id="top-1"),
        pytest.param({}, {"num_experts": 3}, id="top-1, normalized"),
        pytest.param(POST_NORM | {"use_pre_norm": False}, EXPERTS, id="post-norm"),
        pytest.param({}, {"num_experts": 2, "num_experts_per_tok": 2}, id="all experts"),
        pytest.param(EXPERTS, DOUBLED, id="more experts"),
    ],
)
def test_the_copies_learn_different_things(style, changes, tmp_path):
    changes = changes | {"base_num_decoder_layers": 3}
    larger = grown(saved(tmp_path / "source", **style, base_num_decoder_layers=1), tmp_path / "out", **changes)
    # Without decay, a weight moves only if it has a gradient.
    train(tmp_path, **style | changes, load_parameters_path=larger, adam_weight_decay=0, steps=4)
    before, after = weights(larger), weights(tmp_path / "run")
    fixed_weights = "num_experts_per_tok" not in changes and "norm_topk_prob" not in changes
    for name in (name for name in after if name.startswith("layers.") and not (fixed_weights and "router" in name)):
        moved = np.abs(after[name] - before[name])
        assert moved.max(tuple(range(2 if ".experts." in name else 1, moved.ndim))).min() > 1e-4, name
        assert min(distances(after[name])) > 1e-4, name
        if ".experts." in name:
            assert min(min(distances(layer)) for layer in after[name] - before[name]) > 1e-4, name


@pytest.mark.slow
def test_a_trained_run_keeps_its_held_out_loss_and_exports(tmp_path, capsys):
    text = text_settings(tmp_path)
    train(tmp_path, **text, steps=3, base_num_decoder_layers=1)
    larger = grown(tmp_path / "run", tmp_path / "out", **EXPERTS, base_num_decoder_layers=2)
    assert "base_num_decoder_layers=2 num_experts=4 num_experts_per_tok=2" in capsys.readouterr().out
    losses = []
    for run in (tmp_path / "run", larger):
        held_out = {"eval_sets": f"text={text['grain_train_files']}", "report_file": tmp_path / "scores.json"}
        evaluate.main([None, *arguments(load_parameters_path=run, **held_out)])
        losses.append(json.loads((tmp_path / "scores.json").read_text())["eval/text/loss"])
    assert losses[1] == pytest.approx(losses[0], abs=1e-5)
    export.main([None, larger, tmp_path / "hf"])
    fields = json.loads((tmp_path / "hf/config.json").read_text())
    assert (fields["model_type"], fields["num_local_experts"], fields["num_hidden_layers"]) == ("mixtral", 4, 2)


def test_new_layers_are_spread_between_the_old_ones_of_a_hugging_face_model(tmp_path, small_blocks):
    source = GOLDENS / "replay/qwen3/hf"
    theirs, depth = families.tensors(source), json.loads((source / "config.json").read_text())["num_hidden_layers"]
    export.main([None, grown(source, tmp_path / "out", base_num_decoder_layers=2 * depth), tmp_path / "hf"])
    for name, tensor in families.tensors(tmp_path / "hf").items():
        words = name.split(".")
        old, is_new = divmod(int(words[2]), 2) if words[1] == "layers" else (None, False)
        wanted = theirs[name if old is None else ".".join([*words[:2], str(old), *words[3:]])]
        np.testing.assert_array_equal(tensor, 0 * wanted if is_new and words[-2] in ("o_proj", "down_proj") else wanted)


def test_chosen_layers_keep_their_weights_and_kinds(tmp_path):
    style = {
        "attention_pattern": "LLG",
        "sliding_window_size": 5,
        "nope_layer_interval": 3,
        "first_num_dense_layers": 2,
    }
    source = saved(tmp_path / "source", **EXPERTS, **style, base_num_decoder_layers=6)
    student = grown(source, tmp_path / "out", "--keep-layers", "1-2,4")
    config, before, after = manifest.read(manifest.find(student)).config, weights(source), weights(student)
    assert (config.layer_letters, config.feed_forward_letters, config.nope_layers) == ("LGL", "DEE", (1,))
    for name, found in after.items():
        rows = {"mlp": [1], "moe": [0, 2]}.get(name.split(".")[1], [1, 2, 4]) if name.startswith("layers.") else ...
        np.testing.assert_array_equal(found, before[name][rows])


def test_a_plug_in_says_with_which_weights_it_changes_nothing(tmp_path):
    example = (Path(__file__).parents[2] / "examples/gated_convolution/plugin.py").read_text()
    (silent := tmp_path / "silent.py").write_text(example)
    (says := tmp_path / "says.py").write_text(
        f"{example}\n    def neutral_weights(self):\n        return {{'out.kernel': 0}}\n"
    )
    source = saved(tmp_path / "source", plugins=silent, attention_pattern="C")
    with pytest.raises(InputError, match="the method neutral_weights"):
        grown(source, tmp_path / "out", plugins=silent, **DEEPER)
    kernel = weights(grown(source, tmp_path / "out", plugins=says, **DEEPER))["layers.gated_convolution.out.kernel"]
    assert kernel.any((1, 2)).tolist() == [True, True, False, False]


def test_what_would_change_the_function_is_refused_and_leaves_nothing(tmp_path):
    dense, routed = saved(tmp_path / "dense"), saved(tmp_path / "routed", **EXPERTS)
    grouped = saved(tmp_path / "grouped", **EXPERTS, n_routing_groups=2, topk_routing_group=1)
    mixed = saved(tmp_path / "mixed", mhc_expansion_rate=2)
    damaged = shutil.copytree(dense, tmp_path / "damaged")
    chunks = damaged / "checkpoints/3/items/params.layers.mlp.up.kernel"
    shutil.copy(chunks / "0.0.0", chunks / "0.1.0")
    for source, words, message in [
        (dense, "", "Nothing changes"),
        (dense, "base_emb_dim=64", "cannot change base_emb_dim"),
        (dense, "num_expert=4", "Did you mean num_experts"),
        (dense, "num_experts=2 num_experts_per_tok=3", "must not exceed"),
        (dense, "num_experts=4 base_moe_mlp_dim=8", "No expert can hold the dense MLP"),
        (dense, "num_experts=4 moe_beside_mlp=true", "Add moe_beside_mlp=false"),
        (dense, "base_num_decoder_layers=1", "--keep-layers 0-0"),
        (dense, "--keep-layers 0,2", "numbered 0 to 1"),
        (dense, "--keep-layers 1,0", "in rising order"),
        (dense, "base_num_decoder_layers=3 nope_layers=[0,1]", "no place for the source's layer 0"),
        (routed, "num_experts=8", "Use num_experts=8 num_experts_per_tok=4"),
        (routed, "num_experts=1 num_experts_per_tok=1", "cannot remove experts"),
        (routed, "norm_topk_prob=false", "another norm_topk_prob"),
        (grouped, "num_experts=8 num_experts_per_tok=4", "n_routing_groups"),
        (mixed, "base_num_decoder_layers=3", "has no such weights"),
        (damaged, "num_experts=2", "does not match its checksum"),
        (tmp_path / "none", "num_experts=2", "holds no checkpoint"),
    ]:
        with pytest.raises(InputError, match=message):
            grown(source, tmp_path / "out", *words.split())
        assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    with pytest.raises(InputError, match="OUT comes after SOURCE"):
        grown(dense, routed, num_experts=2)
    with pytest.raises(InputError, match="stands where OUT belongs"):
        grown(dense, "num_experts=2")
    with pytest.raises(InputError, match="a grown model, with no optimizer's state"):
        train(tmp_path, num_experts=2, load_full_state_path=grown(dense, tmp_path / "out", num_experts=2))


@pytest.mark.parametrize(
    ("settings", "cure"),
    [
        ({"num_experts": 4, "override_model_config": True}, "OUT num_experts=4 num_experts_per_tok=1`"),
        (
            EXPERTS | {"norm_topk_prob": False, "routed_scaling_factor": 2.5},
            "OUT num_experts=4 num_experts_per_tok=2 norm_topk_prob=false routed_scaling_factor=2.5`",
        ),
        ({"base_num_decoder_layers": 3}, "OUT base_num_decoder_layers=3`"),
        ({"base_num_decoder_layers": 1}, "OUT --keep-layers 0-0`"),
    ],
)
def test_weights_of_another_size_name_grow_before_anything_is_built(settings, cure, tmp_path, monkeypatch):
    monkeypatch.delattr(Program, "__init__")
    with pytest.raises(InputError, match=f"maxtext grow .* {cure}"):
        train(tmp_path, load_parameters_path=saved(tmp_path / "dense"), **settings)


def test_a_resume_with_more_experts_names_grow(tmp_path):
    saved(tmp_path / "run")
    with pytest.raises(InputError, match=r"Cannot resume .*maxtext grow .* OUT num_experts=4 .*OUT to a new run"):
        train(tmp_path, **EXPERTS)
