"""The checkpoints and losses are MaxText 0.2.7's own. end_to_end/maxtext_checkpoints.py makes them."""

import shutil
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorstore as ts

from maxtext.checkpoint import arrays
from maxtext.configs.pyconfig import initialize
from maxtext.convert.maxtext import load as from_maxtext
from maxtext.errors import InputError
from maxtext.trainers.pre_train.start import load_params, restore
from tests.models.test_transformer import logits
from tests.reference.decoder import softmax
from tests.utils.maxtext_cases import losses, read_case, rounding_as_maxtext
from tests.utils.test_helpers import GOLDENS, arguments, program, saved_steps

LLAMA, STEP = "llama3.1-scanned", "checkpoints/2"
AS_HUGGING_FACE = {"fold_query_scale": False, "scale_embedding": True, "norm_gain_offset": 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("maxtext")
    with tarfile.open(GOLDENS / "maxtext.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def built(run, **settings):
    return program(initialize([None, *arguments(**read_case(run)["settings"] | settings)]))


def state_of(run, **settings):
    return restore(built(run, load_full_state_path=run, enable_checkpointing=False, **settings), {}, None).state


def stored(run, name):
    store = {"driver": "ocdbt", "base": f"file://{run / STEP}/items/", "path": name}
    return ts.open({"driver": "zarr3", "kvstore": store}).result()


def test_a_run_folder_of_maxtexts_resumes_with_its_losses(runs, tmp_path, capsys):
    shutil.copytree(runs / LLAMA, tmp_path / "run")
    with pytest.raises(InputError, match=r"position in the data cannot be carried over.*restart_data=true"):
        losses(runs / LLAMA, tmp_path, restart_data=False)
    np.testing.assert_allclose(losses(runs / LLAMA, tmp_path), read_case(runs / LLAMA)["losses"], atol=1e-5)
    assert "The data starts from its beginning" in capsys.readouterr().err
    assert saved_steps(tmp_path) == [2, 5]


@pytest.mark.parametrize(
    ("name", "settings", "tolerance"),
    [
        ("qwen3_moe-unscanned", {}, 1e-5),
        ("gemma2-scanned", {}, 1e-5),
        ("gemma2-scanned", AS_HUGGING_FACE | {"normalize_embedding_logits": False}, 2e-4),  # It rounds other values.
    ],
)
def test_weights_give_maxtexts_loss(name, settings, tolerance, runs):
    case, model = read_case(runs / name), built(runs / name, scan_layers=True, **settings)
    tokens = np.array(case["tokens"])
    with rounding_as_maxtext():
        scores = softmax(logits(model, load_params(model, str(runs / name / STEP / "items")), tokens[:, :-1]))
    loss = -np.log(np.take_along_axis(scores, tokens[:, 1:, None], -1)).mean()
    assert loss == pytest.approx(case["losses"][0], abs=tolerance)


def test_moments_scale_as_gradients_do(runs):
    """MaxText skipped spikes here, and had param_scan_axis=0. Without the folded scale, queries are sqrt(8) larger."""
    run = runs / "llama2-spikes"
    state = state_of(run, fold_query_scale=False, mu_dtype="bfloat16")
    adam, _, schedule = state.opt_state.wrapped
    for ours, prefix, factor, tolerance in (
        (state.params, "params.params", 8**0.5, 1e-6),
        (adam.mu, "opt_state.inner_state.0.mu", 8**-0.5, 2**-8),
        (adam.nu, "opt_state.inner_state.0.nu", 1 / 8, 1e-6),
    ):
        theirs = stored(run, f"{prefix}.decoder.layers.self_attention.query.kernel").read().result()
        got = np.asarray(ours["layers.attention.query.kernel"], "f4")
        np.testing.assert_allclose(got, theirs.reshape(2, 8, 32) * factor, rtol=tolerance)
    assert adam.mu["embedding"].dtype == "bfloat16"
    assert (state.step, adam.count, schedule.count, state.opt_state.history.steps) == (3, 3, 3, 0)


def split_on_each_axis(run):
    """Four parts of two key heads, so each is half a head."""
    whole = built(run)
    wanted = load_params(whole, str(run))
    mesh = jax.sharding.Mesh(jax.devices(), "x")

    def split(shape, axis):
        spec = [None] * axis + ["x"] if axis < shape.ndim and shape.shape[axis] % 4 == 0 else []
        return jax.ShapeDtypeStruct(shape.shape, shape.dtype, sharding=jax.NamedSharding(mesh, jax.P(*spec)))

    for axis in range(3):
        shapes = {name: split(shape, axis) for name, shape in whole.weights.items()}
        for name, got in from_maxtext.load_weights(run / STEP, whole.config, shapes).items():
            assert got.sharding == shapes[name].sharding
            np.testing.assert_array_equal(got, wanted[name])
    staged = {"ici_pipeline_parallelism": 2, "ici_tensor_parallelism": 2, "optimizer_memory_host_offload": True}
    staged["max_target_length"] = 32
    state = state_of(run, **staged)
    assert jax.tree.map(lambda array: array.sharding, state) == built(run, **staged).shardings
    for name, weight in wanted.items():
        np.testing.assert_array_equal(state.params[name], weight)


def test_any_mesh_gets_the_same_values(runs, four_devices):
    four_devices(split_on_each_axis, runs / LLAMA)


def test_gemmas_padding_is_left_out(runs, tmp_path, capsys):
    run = Path(shutil.copytree(runs / "gemma2-scanned", tmp_path / "run"))
    table = stored(run, "params.params.token_embedder.embedding")
    wanted = table.read().result()
    table.resize(exclusive_max=[32 + 128, 8]).result()[32:].write(np.float32(1)).result()
    np.testing.assert_array_equal(load_params(built(run), str(run))["embedding"], wanted)
    assert "vocab_size=160" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        (LLAMA, {"opt_type": "sgd"}, "opt_type=sgd cannot continue.*load_parameters_path"),
        (LLAMA, {"enable_diloco": True}, "enable_diloco=true cannot continue"),
        (LLAMA, {"decoder_block": "olmoe3"}, "decoder_block=olmoe3"),
        (LLAMA, {"rope_type": "yarn"}, "rope_type=yarn"),
        (LLAMA, {"use_qk_norm": True}, r"lacks the array params.*key_norm\.scale"),
        (LLAMA, {"logits_via_embedding": True}, "this model lacks: decoder.logits_dense.kernel"),
        (LLAMA, {"base_num_decoder_layers": 1}, r"\(8, 2, 4, 8\), where this model needs floats \(8, 1, 4, 8\)"),
        (LLAMA, {"base_num_query_heads": 8, "base_num_kv_heads": 4, "head_dim": 4}, r"needs floats \(8, 2, 8, 4\)"),
        ("gemma2-scanned", {"base_num_decoder_layers": 2}, "twice its base_num_decoder_layers"),
    ],
)
def test_what_cannot_work_is_refused(name, settings, message, runs):
    with pytest.raises(InputError, match=message):
        state_of(runs / name, **settings)


def test_damage_is_named(runs, tmp_path):
    run = Path(shutil.copytree(runs / LLAMA, tmp_path / "run"))
    chunks = ts.KvStore.open({"driver": "ocdbt", "base": f"file://{run / STEP}/items/"}).result()
    del chunks["params.params.decoder.decoder_norm.scale/c/0"]
    with pytest.raises(InputError, match=r"checkpoints/2 is damaged"):
        state_of(run)


def test_buckets_have_their_own_drivers():
    assert arrays.kvstore("gs://bucket/a/b").items() >= {"driver": "gcs", "bucket": "bucket", "path": "a/b/"}.items()
    assert arrays.kvstore("s3://bucket/items").items() >= {"driver": "s3", "bucket": "bucket", "path": "items/"}.items()
