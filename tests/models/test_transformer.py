import json
import shutil

import jax
import numpy as np
import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.data.batch import assemble
from maxtext.models.weights import bind
from maxtext.specs import counts
from maxtext.trainers.pre_train.start import load_params
from tests.reference import decoder
from tests.utils.test_helpers import GOLDENS, program, tiny_config

FEATURES = {
    "maxtext's llama": {},
    "tied, unfolded, ungated": {"logits_via_embedding": True, "fold_query_scale": False, "mlp_activations": "[relu]"},
    "all switches, scanned": {
        "base_num_decoder_layers": 4,
        "scan_layers": True,
        "attention_pattern": "LG",
        "sliding_window_size": 5,
        "local_rope_max_timescale": 50,
        "use_qk_norm": True,
        "use_post_attn_norm": True,
        "use_post_ffw_norm": True,
        "norm_gain_offset": 1,
        "scale_embedding": True,
        "query_pre_attn_scalar": 3,
        "attn_logits_soft_cap": 2,
        "final_logits_soft_cap": 3,
        "mlp_activations": "[gelu,linear]",
    },
}


def logits(built, params, *inputs):
    def forward(params):
        model = bind(built.model, params)
        return model.logits(model(*inputs)[0])

    with jax.default_matmul_precision("highest"):
        return np.asarray(jax.jit(forward)(params))


def random_params(built):
    random = np.random.default_rng(1)
    return {name: random.normal(0, 0.3, shape.shape).astype("f4") for name, shape in built.shapes.params.items()}


@pytest.mark.parametrize("features", FEATURES)
def test_each_packed_document_gets_the_logits_that_numpy_gives_it_alone(features):
    config = tiny_config(**FEATURES[features])
    built, random = program(config), np.random.default_rng(0)
    params, first, second = random_params(built), random.integers(264, size=13), random.integers(264, size=18)
    batch = assemble([[first, second]], 1, 32, packed=True)
    got = logits(built, params, batch.inputs, batch.positions, batch.segments)[0]
    np.testing.assert_allclose(got[:12], decoder.logits(config, params, first[:-1]), atol=2e-5)
    np.testing.assert_allclose(got[12:29], decoder.logits(config, params, second[:-1]), atol=2e-5)


@pytest.mark.parametrize(
    "case", ["llama3", "qwen3", "gemma2", "olmo3", "qwen3_moe", "mixtral", "olmoe3_emo", "olmoe3_hybrid"]
)
def test_imported_weights_give_pytorchs_logits(case):
    folder = GOLDENS / "replay" / case
    built = program(initialize([None, f"model_name={folder / 'hf'}", "dtype=float32"]))
    wanted = np.load(folder / "logits.npy")
    tokens = np.fromfile(folder / "tokens.npy", "<u2")[: 2 * wanted.shape[1]].reshape(2, -1)
    np.testing.assert_allclose(logits(built, load_params(built, str(folder / "hf")), tokens), wanted, atol=1e-4)
    assert counts.parameters(built.spec) == json.loads((folder / "expected.json").read_text())["info"]["parameters"]


def test_olmo3_has_yarn_on_its_full_layers_only(tmp_path):
    shutil.copy(GOLDENS / "yarn/config.json", tmp_path)
    shutil.copy(GOLDENS / "replay/olmo3/hf/model.safetensors", tmp_path)
    built = program(initialize([None, f"model_name={tmp_path}", "dtype=float32"]))
    tokens = np.fromfile(GOLDENS / "replay/olmo3/tokens.npy", "<u2")[None, :64]
    got = logits(built, load_params(built, str(tmp_path)), tokens)
    np.testing.assert_allclose(got, np.load(GOLDENS / "yarn/logits.npy"), atol=1e-4)


def test_initial_weights_have_maxtexts_distributions():
    params = program(tiny_config(base_emb_dim=128, base_mlp_dim=256, head_dim=16)).initial_params()
    spreads = {
        "embedding": 1,
        "head": 128**-0.5,
        "layers.attention.query.kernel": 128**-0.5 / 4,
        "layers.attention.key.kernel": 128**-0.5,
        "layers.attention.out.kernel": 64**-0.5,
        "layers.mlp.down.kernel": 256**-0.5,
    }
    for name, spread in spreads.items():
        assert np.std(params[name]) == pytest.approx(spread, rel=0.03), name
    assert np.abs(params["head"]).max() < 2.28 * 128**-0.5 < np.abs(params["layers.attention.key.kernel"]).max()
    assert (params["final_norm.scale"] == 1).all()
    assert not np.array_equal(*params["layers.mlp.up.kernel"])


def matrix_products(**settings):
    config = tiny_config(attention="dot_product", base_num_decoder_layers=1, **settings)
    return str(program(config).trace_train_step().jaxpr).count("dot_general[")


# A layer has nine products: q, k, v, scores, context, out, gate, up, and down, whose result no gradient needs.
@pytest.mark.parametrize(
    ("settings", "repeated"),
    [
        ({"remat_policy": "full"}, 8),
        ({"remat_policy": "save_out_proj"}, 7),
        ({"remat_policy": "save_qkv_proj"}, 5),
        ({"remat_policy": "save_dot_except_mlp"}, 4),
        ({"remat_policy": "minimal"}, 2),
        ({"remat_policy": "minimal_with_context"}, 1),
        ({"remat_policy": "custom", "qkv_proj": "device", "mlpwi_0": "device"}, 4),
    ],
)
def test_a_remat_policy_repeats_only_the_products_that_it_does_not_keep(settings, repeated):
    assert matrix_products(**settings) - matrix_products(remat_policy="none") == repeated
