"""Lowers the whole training step for TPUs, which needs no libtpu, and looks for each kernel in the program.

Lowering checks a kernel's types, block shapes and operations. Whether it fits on-chip memory only the compiler knows.
"""

import re
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
from jax.sharding import AbstractDevice, AbstractMesh, AxisType

from maxtext.specs.hardware import chips
from maxtext.trainers.pre_train import program
from maxtext.trainers.pre_train.driver_stand_ins import described_tpu
from tests.utils import scoring_steps
from tests.utils.test_helpers import tiny_config

MODEL = (
    "base_emb_dim=256 base_mlp_dim=512 head_dim=128 vocab_size=512 max_target_length=512 per_device_batch_size=2 "
    "dtype=bfloat16 matmul_precision=default dataset_type=grain grain_file_type=text grain_train_files=unread.txt "
    "tokenizer_type=bytes packing=true"
)
EXPERTS = "decoder_block=qwen3_moe num_experts=8 num_experts_per_tok=2 base_moe_mlp_dim=384"
KDA = "attention_pattern=KG use_tokamax_kda=true"
SPLASH_KERNELS = "splash_mha_fwd_segmented", "splash_mha_dq_segmented", "splash_mha_dkv_segmented"
KDA_KERNELS = "_fused_gate_intra", "_chunk_kda_fwd_h_o", "_chunk_kda_bwd_dAv", "_fused_dhu_wy_intra"
needs_tokamax = pytest.mark.skipif(not find_spec("tokamax"), reason="needs Tokamax, and so Python 3.12")


@pytest.fixture
def lower(monkeypatch):
    def text(settings, chip="v5p", devices=4, slices=1, steps=lambda built: [built.trace_train_step()]):
        config = tiny_config(**dict(word.split("=") for word in f"{MODEL} {settings}".split()))
        kind, cores = chips()[chip].device_kinds[0], chips()[chip].cores_per_chip // chips()[chip].devices
        device = AbstractDevice(device_kind=kind, num_cores=cores, platform="tpu")

        def mesh(config, layout, devices):
            types = (AxisType.Auto,) * len(layout.axes)
            return AbstractMesh(tuple(layout.sizes.values()), tuple(layout.axes), types, abstract_device=device)

        monkeypatch.setattr(program, "build_mesh", mesh)
        built = program.Program(config, [SimpleNamespace(platform="tpu", device_kind=kind)] * devices, slices)
        with described_tpu(built.rules.mesh):
            return "".join(step.lower(lowering_platforms=("tpu",)).as_text() for step in steps(built))

    return text


def missing(text, *kernels):
    names = re.findall(r'@tpu_custom_call.*kernel_name = "([^"]*)"', text)
    return [kernel for kernel in kernels if not any(name.startswith(kernel) for name in names)]


def megablox_results(text):
    """Returns the output shapes of a program's megablox kernels, which all have the same name."""
    shapes = re.findall(r'@tpu_custom_call.*kernel_name = "kernel".*-> tensor<([\dx]+)x\w+>', text)
    return {tuple(map(int, shape.split("x"))) for shape in shapes}


@pytest.mark.parametrize(
    ("settings", "operations"),
    [
        ("attention_pattern=LG sliding_window_size=128 attn_logits_soft_cap=30", []),
        ("ici_context_parallelism=2 context_parallel_strategy=all_gather", ["all_gather", "collective_permute"]),
        ("ici_context_parallelism=2 context_parallel_strategy=ulysses", ["all_to_all"]),
        ("ici_tensor_sequence_parallelism=2 use_collective_matmul=true", ["collective_permute"]),
        ("ici_pipeline_parallelism=2", ["collective_permute"]),
        ("ici_data_parallelism=2 gradient_accumulation_steps=2 gradient_reduce_dtype=float32", ["reduce_scatter"]),
        ("ici_pipeline_parallelism=2 attention_pattern=LG sliding_window_size=128", ["stablehlo.case"]),
        ("attention_sink=true attention_bias=true ici_context_parallelism=2", []),
        ("decoder_block=llama4 nope_layer_interval=2 chunk_attn_window_size=128", []),
        ("attention_pattern=LG sliding_window_size=128 global_head_dim=512 share_kv_projections=true", []),
        ("decoder_block=deepseek q_lora_rank=128 mtp_num_layers=1 use_qk_clip=true ici_context_parallelism=2", []),
        ("decoder_block=qwen3_next attention_pattern=KG ici_tensor_parallelism=2", []),
        ("optimizer_memory_host_offload=true", ["pinned_host"]),
        ("remat_policy=minimal_offloaded", ["pinned_host"]),
        ("quantization=int8", ["xi8>"]),
    ],
)
def test_splash_lowers_forward_and_backward_with(lower, settings, operations):
    text = lower(settings)
    assert not missing(text, *SPLASH_KERNELS)
    assert [operation for operation in operations if operation not in text] == []


@pytest.mark.parametrize(
    ("settings", "experts", "exchange"),
    [
        ("", 8, ""),
        ("quantization=fp8", 8, ""),
        ("ici_expert_parallelism=4", 2, "ragged_all_to_all"),
        ("ici_expert_parallelism=4 quantization=int8", 2, "ragged_all_to_all"),
        ("ici_expert_parallelism=2 ici_pipeline_parallelism=2", 4, "ragged_all_to_all"),
        ("ici_expert_parallelism=4 use_ragged_all_to_all=false", 2, "stablehlo.all_to_all"),
    ],
)
def test_megablox_lowers_forward_and_backward_with(lower, settings, experts, exchange):
    text = lower(f"{EXPERTS} {settings}")
    shapes = megablox_results(text)
    # Hidden units and outputs, or their gradients; then the gradients of this device's experts.
    assert {shape[-1] for shape in shapes if shape[-2] > 384} == {256, 384}
    assert {(experts, 256, 384), (experts, 384, 256)} <= {shape[-3:] for shape in shapes}
    assert exchange in text if exchange else "all_to_all" not in text
    assert bool(re.search(rf"<{experts}x256x384x(i8|f8\w+)>", text)) == ("quantization" in settings)


@needs_tokamax
@pytest.mark.parametrize(
    ("settings", "cluster"),
    [
        ("", {"chip": "tpu7x", "devices": 1}),
        ("ici_context_parallelism=2 remat_policy=minimal_with_context", {"chip": "v6e"}),
        ("ici_pipeline_parallelism=2 base_num_decoder_layers=4", {"chip": "v6e"}),
        ("enable_diloco=true dcn_diloco_parallelism=2", {"chip": "v6e", "slices": 2}),
    ],
)
def test_tokamax_kda_lowers_forward_and_backward_with(lower, settings, cluster):
    assert not missing(lower(f"{KDA} {settings}", **cluster), *KDA_KERNELS, *SPLASH_KERNELS)


def test_olmoe3_lowers_with_our_own_delta_rule_under_diloco(lower):
    olmoe3 = "decoder_block=olmoe3 attention_pattern=KG enable_diloco=true dcn_diloco_parallelism=2"
    text = lower(f"{EXPERTS} {olmoe3} ici_expert_parallelism=2", slices=2)
    assert missing(text, *KDA_KERNELS, *SPLASH_KERNELS) == list(KDA_KERNELS)
    assert megablox_results(text)


def test_scoring_and_generation(lower):
    text = lower(f"{EXPERTS} ici_expert_parallelism=2", steps=scoring_steps.traced)
    assert text.count("module @") == 3 and not missing(text, SPLASH_KERNELS[0]) and megablox_results(text)
