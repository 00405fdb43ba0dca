"""Compiles the same jobs here and in MaxText 0.2.7, in turn, with the real TPU compiler.

    python benchmarks/compile_memory.py --maxtext-python ../peer/bin/python

Peaks are the compiler's. FLOPs are those of the matrix products in each side's lowered program, recomputation included.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import peer
from jax.extend.mlir import ir
from jax.interpreters import mlir

from maxtext.inspection.flops import matmul_flops
from maxtext.specs.hardware import topology

ONE_ROW = "compile_topology_num_slices=1 per_device_batch_size=1"
DILOCO = "compile_topology_num_slices=2 ici_fsdp_parallelism=-1 dcn_diloco_parallelism=2 enable_diloco=true"
CASES = {
    "llama3.1-8b": f"compile_topology=v5p-8 max_target_length=8192 {ONE_ROW}",
    "olmo3-7b": f"compile_topology=v5p-8 max_target_length=8192 {ONE_ROW}",
    "qwen3-30b-a3b": f"compile_topology=v5p-32 max_target_length=4096 ici_expert_parallelism=8 {ONE_ROW}",
    "gemma2-2b+diloco": f"compile_topology=tpu7x-8 {DILOCO}",
    "qwen3-30b-a3b+diloco": f"compile_topology=tpu7x-16 {DILOCO}",
}


def ours(settings: list[str], folder: Path) -> tuple[float, float, float]:
    run = peer.ours("train_compile", [*settings, f"report_file={folder}/report.json"]).run()
    report = json.loads((folder / "report.json").read_text())
    return report["peak_bytes_per_device"] / 2**30, run.cpu_seconds, report["matmul_flops_per_step"]


def maxtext(python: str, settings: list[str], folder: Path) -> tuple[float, float, float]:
    run = peer.maxtext(
        python, "train_compile", settings, JAX_DUMP_IR_TO=str(folder), JAX_DUMP_IR_MODES="stablehlo"
    ).run()
    peaks = [float(match[1]) for _, line in run.lines if (match := re.search(r"(?i)peak[^:=]*: ([\d.]+) GiB", line))]
    given = dict(setting.split("=") for setting in settings)
    devices = topology(given["compile_topology"]).devices * int(given["compile_topology_num_slices"])
    with mlir.make_ir_context():
        module = ir.Module.parse(max(folder.glob("*.mlir"), key=lambda path: path.stat().st_size).read_text())
        return peaks[-1], run.cpu_seconds, matmul_flops(module, devices)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--maxtext-python", required=True)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    options = parser.parse_args()

    print("| Model | Trainer | Peak GiB | CPU seconds | Matmul FLOPs |\n|---|---|--:|--:|--:|")
    for model in options.models:
        settings = f"model_name={model.partition('+')[0]} {CASES[model]} remat_policy=full".split()
        with tempfile.TemporaryDirectory() as folder:
            mine, theirs = ours(settings, Path(folder)), maxtext(options.maxtext_python, settings, Path(folder))
        for name, (peak, seconds, flops) in (("ours", mine), ("MaxText", theirs)):
            print(f"| {model} | {name} | {peak:.2f} | {seconds:.0f} | {flops:.3e} |")
        print(f"| {model} | ratio |", *(f"{a / b:.3f} |" for a, b in zip(mine, theirs, strict=True)), flush=True)


if __name__ == "__main__":
    main()
