"""Compiles real jobs for GPUs that are only described, and reads the programs. It needs the cuda extra, and no GPU."""

import json
import math
import multiprocessing
import re
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest

from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.train_compile import main
from tests.utils import scoring_steps

pytestmark = pytest.mark.needs_cuda
GIB = 2**30
TEXT = "dataset_type=grain grain_file_type=text grain_train_files=unread.txt tokenizer_type=bytes"
LLAMA = "model_name=llama3.1-8b per_device_batch_size=1"
SHALLOW = "override_model_config=true base_num_decoder_layers=2"
SMALL = (
    "decoder_block=qwen3_moe base_emb_dim=256 base_num_decoder_layers=2 base_num_query_heads=2 base_num_kv_heads=2 "
    "vocab_size=512 num_experts=8 num_experts_per_tok=2 base_moe_mlp_dim=384 max_target_length=512 "
    "per_device_batch_size=2 ici_expert_parallelism=2"
)


def compiled(folder, settings):
    """Runs train_compile for H100s, and returns its report and the text of the compiled step."""
    programs, original = [], Program.compile

    def compile_and_keep(*inputs):
        programs.append(original(*inputs))
        return programs[-1]

    with mock.patch.object(Program, "compile", compile_and_keep):
        words = dict(word.split("=") for word in f"{TEXT} compile_topology=h100-8 {settings}".split())
        main([None, *map("=".join, words.items()), f"report_file={folder}/report.json"])
    return json.loads((folder / "report.json").read_text()), programs[-1].as_text()


def kernels(text):
    """Counts the calls of each Mosaic kernel in a program. Attention's two backward kernels count as "other"."""
    calls = [line for line in text.splitlines() if 'custom_call_target="mosaic_gpu' in line]
    names = (re.search("flash_attention_sm|ragged_dot_sm|ragged_contracting", line) for line in calls)
    return Counter(name[0].removesuffix("_sm") if name else "other" for name in names)


def shapes(text):
    return {tuple(map(int, dims.split(","))) for dims in re.findall(r"\b(?:bf16|f32|pred|s8|s32)\[([\d,]+)\]", text)}


def calls(report, kind):
    return {each["axes"]: each["calls"] for each in report["collectives"] if each["kind"] == kind}


def test_llama_recomputes_next_to_nothing(tmp_path):
    report, text = compiled(tmp_path, f"{LLAMA} max_target_length=8192")
    projections = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336) + 4096 * 128256
    assert report["matmul_flops_per_step"] <= 1.05 * 6 * projections * 8 * 8192
    assert report["fits"]
    assert kernels(text) == {"flash_attention": 1, "other": 2}


def test_long_packed_sequences_cost_no_memory_and_have_no_mask(tmp_path):
    job = f"{LLAMA} {SHALLOW} max_target_length=65536 remat_policy=full"
    (packed, text), (unpacked, _) = (compiled(tmp_path, f"{job} packing={packing}") for packing in (True, False))
    assert packed["peak_bytes_per_device"] <= 1.02 * unpacked["peak_bytes_per_device"]
    assert max(map(math.prod, shapes(text))) < 65536**2 / 2
    backward = [line for line in text.splitlines() if "mosaic_gpu" in line and "flash_attention_sm" not in line]
    assert backward
    assert not any("65536" in line.partition("custom-call(")[0] for line in backward)  # It goes block by block.


def test_gemma_has_fused_attention_for_both_kinds_of_layer(tmp_path):
    job = f"model_name=gemma2-9b {SHALLOW} per_device_batch_size=1 max_target_length=8192"
    _, text = compiled(tmp_path, f"{job} remat_policy=minimal_with_context")
    assert kernels(text) == {"flash_attention": 2, "other": 4}
    assert not any(shape[-2:] == (8192, 8192) for shape in shapes(text))


def test_qwen_takes_one_exchange_each_way_and_copies_no_expert(tmp_path):
    job = "model_name=qwen3-30b-a3b compile_topology_num_slices=4 per_device_batch_size=2 max_target_length=4096"
    mesh = "ici_expert_parallelism=8 dcn_fsdp_parallelism=4 dcn_data_parallelism=1"
    report, text = compiled(tmp_path, f"{job} {mesh} remat_policy=full")
    assert report["peak_bytes_per_device"] <= 22 * GIB
    assert calls(report, "ragged-all-to-all")["expert"] == 48 * (5 + 3)  # Of tokens, and of their weights.
    assert "expert" not in calls(report, "all-to-all")
    assert kernels(text)["ragged_dot"] >= 9 and kernels(text)["ragged_contracting"] >= 3
    assert {shape[0] for shape in shapes(text) if len(shape) == 3 and set(shape[1:]) == {2048, 768}} == {16}


def test_the_olmo_hybrid_has_the_same_kernels(tmp_path):
    job = "model_name=olmo35-tiny compile_topology_num_slices=2 per_device_batch_size=1 max_target_length=8192"
    report, text = compiled(tmp_path, f"{job} {SHALLOW} attention_pattern=KG first_num_dense_layers=0")
    assert report["fits"]
    assert {"flash_attention", "ragged_dot", "ragged_contracting"} <= kernels(text).keys()


def test_quantized_experts_multiply_8_bit_operands_in_a_pipeline(tmp_path):
    _, text = compiled(tmp_path, f"{SMALL} quantization=fp8_full ici_pipeline_parallelism=2")
    assert re.search(r"f8e4m3fn\[(1,)*4,(256,384|384,256)\]", text)
    assert "ragged-all-to-all" in text


def test_the_kernels_work_under_diloco_with_gathered_keys(tmp_path):
    mesh = "enable_diloco=true ici_diloco_parallelism=2 ici_context_parallelism=2 context_parallel_strategy=all_gather"
    _, text = compiled(tmp_path, f"{SMALL} {mesh} max_target_length=16384 per_device_batch_size=0.5")
    assert {"flash_attention", "ragged_dot", "ragged_contracting"} <= kernels(text).keys()


def test_sinks_biases_and_chunks_keep_the_fused_kernels_in_stages_that_differ(tmp_path):
    switches = "attention_sink=true mlp_bias=true attention_pattern=LG chunk_attn_window_size=128"
    _, text = compiled(tmp_path, f"{SMALL} {switches} routed_weights_on_input=true ici_pipeline_parallelism=2")
    assert {"flash_attention", "ragged_dot", "ragged_contracting"} <= kernels(text).keys()
    assert " conditional(" in text


def test_latent_attention_is_fused_with_prediction_and_qk_clip(tmp_path):
    latent = "decoder_block=deepseek q_lora_rank=128 kv_lora_rank=128 mtp_num_layers=1 use_qk_clip=true opt_type=muon"
    _, text = compiled(tmp_path, f"{SMALL} {latent} max_target_length=1280 attention_pattern=KG delta_type=gdn")
    assert {"flash_attention", "ragged_dot", "ragged_contracting"} <= kernels(text).keys()
    assert not any(shape[-2:] == (1280, 1280) for shape in shapes(text))


def test_blackwell(tmp_path):
    job = f"{SMALL} compile_topology=b200-8 head_dim=256 attn_logits_soft_cap=50"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # Each is for one kind of GPU.
        _, text = process.submit(compiled, tmp_path, job).result()
    assert "flash_attention_sm100" in text and "ragged_dot_sm100" in text


@pytest.mark.parametrize("sizes", [(192, 128), (64, 64)])
def test_values_may_be_narrower_than_keys_and_sequences_of_any_length(sizes):
    import jax
    from jax.sharding import SingleDeviceSharding

    from maxtext.kernels.tokamax_gpu import attention
    from maxtext.runtime.topologies import described_devices
    from maxtext.specs.hardware import topology
    from maxtext.trainers.pre_train.driver_stand_ins import described_gpu

    def loss(*operands):
        return attention(*operands, 100, None).astype("f").var()

    (device,), (keys, values) = described_devices(topology("h100-1"), 1), sizes
    arrays = [((2, 999, *shape), "bfloat16") for shape in ((8, keys), (2, keys), (2, values))] + [((2, 999), "i")]
    operands = (jax.ShapeDtypeStruct(*each, sharding=SingleDeviceSharding(device)) for each in arrays)
    with described_gpu(device):
        text = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*operands).compile().as_text()
    assert kernels(text) == {"flash_attention": 1, "other": 2}


def test_scoring_and_generation_compile(tmp_path):
    """Only the step that scores an eval set has fused attention, while every step has the experts' kernel."""
    found, original = [], Program.trace_train_step

    def with_ours(program, **options):
        found.extend(kernels(step.lower().compile().as_text()) for step in scoring_steps.traced(program))
        return original(program, **options)

    with mock.patch.object(Program, "trace_train_step", with_ours):
        compiled(tmp_path, f"{SMALL} remat_policy=full")
    assert [set(each) for each in found[:3]] == [{"flash_attention", "ragged_dot"}, {"ragged_dot"}, {"ragged_dot"}]


def sent(report, kind, axes):
    return sum(each["bytes"] for each in report["collectives"] if (each["kind"], each["axes"]) == (kind, axes))


def test_gradients_cross_the_slow_network_once_and_fsdp_scatters_them(tmp_path):
    job = f"{LLAMA} {SHALLOW} compile_topology=h100-16 gradient_accumulation_steps=8 gradient_reduce_dtype=float32"
    report, _ = compiled(tmp_path, job)
    shard, table = report["weight_bytes_per_device"], 4 * 128_256 * 4096
    assert sum(each["bytes"] for each in report["collectives"] if "data" in each["axes"]) == pytest.approx(shard, 1e-3)
    assert sent(report, "reduce-scatter", "fsdp") == pytest.approx(8 * (8 * shard - table), 1e-3)  # In float32.
    assert sent(report, "all-reduce", "fsdp") < shard / 100


def test_a_streaming_merge_is_under_way_while_the_layers_run(tmp_path):
    job = f"{LLAMA} {SHALLOW} compile_topology=h100-16 enable_diloco=true dcn_diloco_parallelism=2"
    _, text = compiled(
        tmp_path, f"{job} enable_streaming_diloco=true num_diloco_fragments=3 num_communication_overlapping_steps=1"
    )
    entry = text.partition("\nENTRY")[2]
    starts = re.finditer(r"%(reduce-scatter-start\S*) = .*diloco_sync", entry)
    assert any(" while(" in entry[start.end() : entry.index(f"done(%{start[1]})")] for start in starts)
