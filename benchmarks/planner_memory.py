"""The planner's peak memory beside the compiler's.

    python benchmarks/planner_memory.py                    the jobs on record
    python benchmarks/planner_memory.py --draw SEED COUNT  draws so many H100 jobs, and compiles those not on record

A job takes about half a minute to compile, and needs the cuda extra. After a change to the step, delete the record's
entries and draw again. The planner's counts were fitted to the jobs of the seeds in FITTED,
and to four of the recipes and documented jobs.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.planner.shape import shape_of
from maxtext.planner.trainer import Plan, plan
from maxtext.specs.hardware import GIB, topology
from maxtext.specs.model import model_spec

RECORD = Path(__file__).parents[1] / "tests/goldens/drawn_memory.json"
FITTED = ("1", "2")
MODELS = [
    "llama2-7b",
    "llama3.1-8b",
    "llama3.1-70b",
    "mistral-7b",
    "qwen2.5-7b",
    "qwen3-1.7b",
    "qwen3-4b",
    "qwen3-14b",
    "qwen3-32b",
    "gemma2-9b",
    "gemma3-12b",
    "olmo3-7b",
    "granite-3.3-8b",
    "smollm3-3b",
    "mixtral-8x7b",
    "qwen3-30b-a3b",
    "olmoe-1b-7b",
    "gpt-oss-20b",
    "glm4.5-air",
    "qwen3.5-9b",
]
POLICIES = ("full", "full", "minimal_with_context", "save_dot_with_context_except_mlp", "save_qkv_proj")


def planned(job: str) -> Plan:
    config = initialize([None, *job.split()])
    slices = max(config.compile_topology_num_slices, 1)
    return plan(config, shape_of(model_spec(config)), topology(config.compile_topology), slices)


def drawn(seed: int) -> Iterator[str]:
    """Of those that can run, and whose weights and optimizer take under half of a device."""
    draws = random.Random(seed)
    while True:
        nodes, axis = (
            draws.choice([1, 2, 4, 8]),
            draws.choice(["", "", "tensor", "context", "pipeline", "expert", "expert"]),
        )
        size, length = draws.choice([2, 4, 8] if axis == "expert" else [2, 4]), draws.choice([2048, 4096, 8192, 16384])
        rows = draws.choice([4096, 8192, 16384]) / length
        job = f"model_name={draws.choice(MODELS)} compile_topology=h100-8 compile_topology_num_slices={nodes}"
        job += f" max_target_length={length} per_device_batch_size={rows:g} remat_policy={draws.choice(POLICIES)}"
        job += f" ici_{axis}_parallelism={size}" * bool(axis)
        job += f" dcn_fsdp_parallelism={nodes}" * (nodes > 1 and draws.random() < 0.6)
        job += " gradient_accumulation_steps=4" * (draws.random() < 0.4)
        with suppress(InputError):
            memory = planned(job).analysis.memory_breakdown
            if memory.weights_gb + memory.optimizer_gb < 40:
                yield job


def compiled(job: str) -> int | None:
    """None if it is refused."""
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", "maxtext.train_compile", *job.split(), f"report_file={folder}/report.json"]
        result = subprocess.run(words, capture_output=True, text=True)
        if not Path(folder, "report.json").exists():
            print(job, result.stderr[-1500:], sep="\n", file=sys.stderr, flush=True)
            return None
        return json.loads(Path(folder, "report.json").read_text())["peak_bytes_per_device"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draw", type=int, nargs=2, metavar=("SEED", "COUNT"))
    parser.add_argument("--at-once", type=int, default=2)
    options, record = parser.parse_args(), json.loads(RECORD.read_text()) if RECORD.exists() else {}
    if options.draw:
        (seed, count), known = options.draw, record.setdefault(str(options.draw[0]), {})
        jobs = [job for job, _ in zip(drawn(seed), range(count), strict=False) if job not in known]
        with ThreadPoolExecutor(options.at_once) as pool:
            for job, peak in zip(jobs, pool.map(compiled, jobs), strict=True):
                known |= {job: peak} if peak else {}
                RECORD.write_text(json.dumps(record, indent=1) + "\n")
    for seed, jobs in record.items():
        plans = {job: planned(job) for job in jobs}
        errors = {job: plans[job].peak_bytes / peak - 1 for job, peak in jobs.items()}
        for job, error in errors.items():
            print(f"{jobs[job] / GIB:6.2f} GiB {error:+6.1%}  {job.replace(' compile_topology=h100-8', '')}")
        sizes = [abs(error) for error in errors.values()]
        short = sum(1e9 * plans[job].analysis.memory_breakdown.with_margin_gb < peak for job, peak in jobs.items())
        print(
            f"Seed {seed}, {'fitted to' if seed in FITTED else 'not fitted to'}: {len(sizes)} jobs, median "
            f"{statistics.median(sizes):.1%}, worst {max(sizes):.1%}, and {short} beyond the margin"
        )


if __name__ == "__main__":
    main()
