"""Trains a Llama of 1.2 billion parameters, a small MoE and Qwen2.5-1.5B on one GPU, here and in PyTorch.

    python -m venv ../torch && ../torch/bin/pip install torch torchao transformers
    python benchmarks/gpu_speed.py --torch-python ../torch/bin/python [key=value ...]

It needs the cuda extra, and about 60 GiB. The settings go to both sides. MFU is of the card's bf16 peak, also for fp8.
Ours runs with the kernels that it chooses, and then once with each setting of --vary. A run that fails stops no other.
Qwen has llmq's setting: bf16 weights and moments, and 524,288 tokens a step in sequences of 1,024. llmq publishes
59,000 tokens/s for it on one H100 in bf16 (github.com/IST-DASLab/llmq).
"""

import argparse
import itertools
import os
import subprocess
import sys

import peer

from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.specs.counts import flops_per_token
from maxtext.specs.hardware import chip_of
from maxtext.specs.model import model_spec

COMMON = (
    "run_name=benchmark hardware=gpu enable_checkpointing=false steps=20 max_target_length=2048 "
    "per_device_batch_size=8 vocab_size=32000 head_dim=128"
)
MODELS = {
    "llama": "base_emb_dim=2048 base_mlp_dim=8192 base_num_decoder_layers=18 base_num_kv_heads=4",
    "moe": "decoder_block=qwen3_moe base_emb_dim=1024 base_num_decoder_layers=12 base_num_query_heads=8 "
    "base_num_kv_heads=4 num_experts=32 num_experts_per_tok=4 base_moe_mlp_dim=768 use_qk_norm=true",
    "qwen": "model_name=qwen2.5-1.5b vocab_size=151936 max_target_length=1024 per_device_batch_size=16 "
    "gradient_accumulation_steps=32 weight_dtype=bfloat16 mu_dtype=bfloat16 steps=4",
}
PRECISIONS = {"bf16": [], "fp8": ["quantization=fp8_full"]}
VARIED = ("deterministic=false", "attention=cudnn_flash_jax", "use_tokamax_gmm=false", "remat_policy=full")


def peak_tflops() -> float:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    name = subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()
    if not (chip := chip_of(name)):
        raise SystemExit(f"{name} is not in hardware.yml. Give its bf16 peak as peak_device_tflops.")
    return chip.bf16_tflops


def speed_of(settings: list[str], torch_python: str | None = None) -> str:
    """The last three cells of a row: ours, unless there is a `torch_python`."""
    config = initialize([None, *settings])
    peak = config.peak_device_tflops or peak_tflops()
    if torch_python:
        run = peer.pytorch(torch_python, settings, compiled=True).run()
    else:
        run = peer.ours("train", settings, JAX_PLATFORMS="cuda,cpu" if config.hardware == "gpu" else "cpu").run()
    tokens = config.per_device_batch_size * config.gradient_accumulation_steps * config.max_target_length
    speed = tokens / run.step_seconds
    flops = flops_per_token(model_spec(config), config.max_target_length).total
    kernels = "; ".join(line.strip() for _, line in run.lines if "remat_policy=" in line)
    return f"{speed:,.0f} | {speed * flops / peak / 1e12:.1%} | {kernels}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--torch-python")
    parser.add_argument("--only-torch", action="store_true")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--vary", nargs="*", metavar="KEY=VALUE", default=VARIED, help=f"default: {' '.join(VARIED)}")
    options = parser.parse_intermixed_args()
    if options.only_torch and not options.torch_python:
        parser.error("--only-torch needs --torch-python")
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")

    ours = [] if options.only_torch else [("ours", [], None), *((f"ours, {x}", [x], None) for x in options.vary)]
    trainers = ours + [("torch.compile", [], options.torch_python)] * bool(options.torch_python)
    failures = []
    print("| Model | Precision | Trainer | Tokens/s | MFU | Kernels |\n|---|---|---|--:|--:|---|", flush=True)
    for precision, (name, varied, python), model in itertools.product(options.precision, trainers, options.model):
        if "use_tokamax_gmm" in name and "num_experts" not in MODELS[model]:
            continue
        settings = [*COMMON.split(), *MODELS[model].split(), *PRECISIONS[precision], *options.settings, *varied]
        try:
            cells = speed_of(settings, python)
        except (SystemExit, InputError) as error:
            failures.append(f"{model}, {precision}, {name}")
            print(error, file=sys.stderr, flush=True)
            cells = "failed | |"
        print(f"| {model} | {precision} | {name} | {cells} |", flush=True)
    if failures:
        sys.exit(f"These failed: {'; '.join(failures)}")


if __name__ == "__main__":
    main()
