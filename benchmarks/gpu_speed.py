"""Trains a Llama of 1.2 billion parameters and a small MoE on one GPU, in bf16 and fp8, here and in PyTorch.

    python -m venv ../torch && ../torch/bin/pip install torch torchao transformers
    python benchmarks/gpu_speed.py --torch-python ../torch/bin/python [key=value ...]

It needs the cuda extra, and about 60 GiB. The settings go to both sides. MFU is of the card's bf16 peak, also for fp8.
"""

import argparse
import os
import subprocess

import peer

from maxtext.configs.pyconfig import initialize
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
}
PRECISIONS = {"bf16": [], "fp8": ["quantization=fp8_full"]}
POLICIES = ("minimal_with_context", "full")


def peak_tflops() -> float:
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"]
    name = subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()
    if not (chip := chip_of(name)):
        raise SystemExit(f"{name} is not in hardware.yml. Give its bf16 peak as peak_device_tflops.")
    return chip.bf16_tflops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--torch-python")
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    options = parser.parse_intermixed_args()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")

    print("| Model | Precision | Trainer | Tokens/s | MFU |\n|---|---|---|--:|--:|")
    for model, precision in ((model, precision) for model in options.model for precision in options.precision):
        settings = [*COMMON.split(), *MODELS[model].split(), *PRECISIONS[precision], *options.settings]
        config = initialize([None, *settings])
        variables = {"JAX_PLATFORMS": "cuda" if config.hardware == "gpu" else "cpu"}
        variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.95"
        peak, tokens = (
            config.peak_device_tflops or peak_tflops(),
            config.per_device_batch_size * config.max_target_length,
        )
        flops = flops_per_token(model_spec(config), config.max_target_length).total
        for trainer in [*POLICIES, *["torch.compile"] * bool(options.torch_python)]:
            if trainer in POLICIES:
                run = peer.ours("train", [*settings, f"remat_policy={trainer}"], **variables)
            else:
                run = peer.pytorch(options.torch_python, settings, compiled=True)
            speed, name = tokens / run.step_seconds, f"ours, {trainer}" if trainer in POLICIES else trainer
            print(f"| {model} | {precision} | {name} | {speed:,.0f} | {speed * flops / peak / 1e12:.1%} |", flush=True)


if __name__ == "__main__":
    main()
