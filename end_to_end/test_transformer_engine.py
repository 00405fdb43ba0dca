"""Compiles our training step for 8 H100s with the real Transformer Engine, and reads its GEMMs. It needs no GPU.

end_to_end/install_te.sh .venv-te && source .venv-te/te.env && pytest end_to_end/test_transformer_engine.py
"""

import inspect
import re
import shutil
from collections import Counter

import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.checkpoint import restoring
from maxtext.errors import InputError
from maxtext.kernels import transformer_engine
from maxtext.trainers.pre_train.driver_stand_ins import described_driver
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.train_compile import main
from tests.utils.test_helpers import column, maths, program, tiny_config, train

pytestmark = pytest.mark.needs_transformer_engine
# Widths differ, so a GEMM's operands say which projection it is. A device has a quarter of each wide dimension.
EMB, MLP, QUERY, KEY = 512, 3072 // 4, 1024 // 4, 1024 // 8
JOB = (
    "compile_topology=h100-8 hardware=gpu_multiprocess ici_tensor_sequence_parallelism=4 per_device_batch_size=0.5 "
    "base_emb_dim=512 base_mlp_dim=3072 base_num_query_heads=8 base_num_kv_heads=4 base_num_decoder_layers=2 "
    "vocab_size=2048 max_target_length=1536 remat_policy=none attention=cudnn_flash_te"
)
NO_COLLECTIVE, GATHER, SCATTER = 0, 1, 2


@pytest.fixture
def compiled(monkeypatch):
    def text(settings):
        programs, original = [], Program.compile

        def compile_and_keep(*inputs):
            programs.append(original(*inputs))
            return programs[-1]

        monkeypatch.setattr(Program, "compile", compile_and_keep)
        main([None, "base.yml", *JOB.split(), *settings.split()])
        return programs[0].as_text()

    return text


def gemms(text):
    """Counts GEMMs by their collective, direction and weight's wide dimension, which is None for a weight gradient."""
    shapes = dict(re.findall(r"%([\w.\-]+) = \w+\[([\d,]*)\]", text))
    found = Counter()
    for line in text.splitlines():
        if re.search(r'custom_call_target="te_gemm', line):
            weight = shapes[re.findall(r"%([\w.\-]+)", line.partition("custom-call(")[2])[2]].split(",")
            width = next(int(size) for size in weight if int(size) != EMB) if len(weight) == 2 else None
            direction = "backward" if "transpose(" in line else "forward"
            found[int(re.search(r"collective_op = (\d)", line)[1]), direction, width] += 1
    return found


def expected(overlap):
    found = Counter({(NO_COLLECTIVE, "backward", None): 7})
    for width, widening, narrowing in ((MLP, 2, 1), (QUERY, 1, 1), (KEY, 2, 0)):
        overlapped = overlap == "full" or (overlap == "mlp" and width == MLP)
        for collective, forward, backward in ((GATHER, widening, narrowing), (SCATTER, narrowing, widening)):
            fused = collective if overlapped else NO_COLLECTIVE
            found += Counter({(fused, "forward", width): forward, (fused, "backward", width): backward})
    return found


@pytest.mark.parametrize(
    ("recipe", "setting", "overlap"),
    [
        ("te_no_quant", "", None),
        ("te_no_quant", "use_te_comm_gemm_overlap=true", "mlp"),
        ("te_no_quant", "te_comm_gemm_overlap=full", "full"),
        ("te_fp8_currentscaling", "", None),
        ("te_fp8_currentscaling", "te_comm_gemm_overlap=full", "full"),
        ("te_fp8_delayedscaling", "te_comm_gemm_overlap=mlp gradient_accumulation_steps=2", "mlp"),
    ],
)
def test_the_right_gemms_gather_and_scatter(recipe, setting, overlap, compiled):
    text = compiled(f"quantization={recipe} {setting}")
    assert gemms(text) == expected(overlap)
    assert ("f8e4m3fn" in text and "f8e5m2" in text and "te_dbias_quantize" in text) == ("fp8" in recipe)


@pytest.mark.parametrize("setting", ["quantization=te_mxfp8 use_te_comm_gemm_overlap=true", "quantization=te_nvfp4"])
def test_blackwells_recipes(setting, compiled):
    with pytest.raises(InputError, match="compute capability"):
        compiled(setting)
    assert sum(gemms(compiled(f"{setting} compile_topology=b200-8")).values()) == 21


@pytest.mark.parametrize("packed", [False, True])
def test_attention_is_asked_for_in_the_librarys_terms(packed, monkeypatch):
    """The kernel itself asks cuDNN for its workspace, which needs a GPU."""
    library, calls = transformer_engine.library("jax.attention"), []
    signature = inspect.signature(library.fused_attn)
    monkeypatch.setattr(library, "fused_attn", lambda *given, **named: calls.append(signature.bind(*given, **named)))
    x = jnp.zeros((1, 6, 2, 8), jnp.bfloat16)
    transformer_engine.attention(x, x, x, jnp.array([[1, 1, 1, 2, 2, 0]]) if packed else None, 3, None, 4)
    given = calls[0].arguments
    lengths, _ = given["sequence_descriptor"].get_seqlens_and_offsets(
        given["attn_mask_type"], given["qkv_layout"], given["window_size"], given["max_segments_per_seq"]
    )
    assert [size for size in lengths[0].ravel().tolist() if size > 0] == ([3, 2] if packed else [6])
    assert given["window_size"] == (2, 0)
    assert given["attn_mask_type"].is_causal()


def test_delayed_scaling_keeps_an_amax_history_and_resumes(tmp_path, monkeypatch):
    """Trains on a CPU, through Transformer Engine's own JAX implementations of its kernels."""
    monkeypatch.setenv("NVTE_JAX_CUSTOM_CALLS", "false")
    monkeypatch.setattr(transformer_engine, "check", lambda target: None)
    settings = {"dtype": "bfloat16", "base_mlp_dim": 64, "gradient_accumulation_steps": 2, "checkpoint_period": 3}
    plain = train(tmp_path / "plain", **settings)
    settings |= {"quantization": "te_fp8_delayedscaling", "eval_interval": 5, "eval_steps": 1}
    with described_driver(90):
        rows = train(tmp_path, **settings)
        shutil.rmtree(tmp_path / "run/checkpoints/5")
        assert maths(train(tmp_path, **settings)) == maths(rows)
    np.testing.assert_allclose(column(rows, "learning/loss"), column(plain, "learning/loss"), rtol=0.01)
    shapes = program(tiny_config(**settings)).shapes
    before, after = (restoring.restore(tmp_path / f"run/checkpoints/{step}", shapes) for step in (0, 3))
    history = after.opt_state.amax_history["layers.mlp.up.amax"]
    assert (history[..., :4] > 0).all() and not history[..., 4:].any()
    weights = before.params["layers.mlp.up.kernel"].astype(jnp.bfloat16)  # Those that step 1 meets.
    np.testing.assert_array_equal(history[:, 1, 2], jnp.abs(weights).max((1, 2)).astype(jnp.float32))
