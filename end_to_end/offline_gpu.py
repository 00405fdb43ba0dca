"""Tries this checkout on a GPU machine with no network, within ten minutes, and writes one report.

    python3 end_to_end/offline_gpu.py report.md --wheels wheels

Nothing needs to be installed: it uses src/, the machine's own JAX and the wheels that docs/check.md collects.
Each part has a time limit, and passes on what it leaves over. One that fails stops no other.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).absolute().parents[1]
LINES_KEPT = 200  # Of each part's output.
VERSIONS = """
import importlib.metadata, sys, jax, orbax.checkpoint, qwix, tokamax, maxtext.trainers.pre_train.loop
print("Python", sys.version.split()[0], [device.device_kind for device in jax.devices()])
print(*(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "flax", "orbax-checkpoint", "tokamax")))
"""
# Between them, these two jobs use each kernel that a GPU chooses by itself.
PACKED = "max_segments_per_seq=8 vocab_size=32768 per_device_batch_size=1 base_emb_dim=2048"
JOBS = {
    "dense": "attention_pattern=LG sliding_window_size=4096 attn_logits_soft_cap=50 head_dim=256 base_mlp_dim=8192 "
    "base_num_query_heads=8 base_num_kv_heads=4 base_num_decoder_layers=4 max_target_length=16384",
    "experts": "attention_pattern=KG num_experts=32 num_experts_per_tok=4 base_moe_mlp_dim=768 head_dim=128 "
    "base_num_query_heads=16 base_num_kv_heads=4 base_num_decoder_layers=4 max_target_length=8192",
}
TINY = (
    "hardware=cpu peak_device_tflops=1 vocab_size=512 base_emb_dim=64 base_mlp_dim=64 base_moe_mlp_dim=64 head_dim=16 "
    "base_num_decoder_layers=2 max_target_length=64 sliding_window_size=16 per_device_batch_size=1 "
    "base_num_query_heads=4 base_num_kv_heads=2 override_model_config=true"
)


class Command(NamedTuple):
    """One Python command, with its relative share of the time."""

    share: float
    arguments: list[str]


class Result(NamedTuple):
    verdict: str
    seconds: float
    output: str


def parts(rehearsal: bool, scratch: Path) -> dict[str, Command]:
    sizes = TINY.split() if rehearsal else ["hardware=gpu"]
    check = ["-m", "maxtext.check", *PACKED.split(), f"base_output_directory={scratch}", f"jax_cache_dir={scratch}/jax"]
    pytest = ["-m", "pytest", "-q", "-rs", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={scratch}/tests"]
    # Collecting the other files would import readers that this machine may lack.
    gpu_tests = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "gpu_only" in path.read_text()]
    replay = ["tests/trainers/test_replay.py", "-k", "test_on_one_device and qwen3_moe"]
    speed = ["benchmarks/gpu_speed.py", *sizes, "check_kernels=false", "--precision", "bf16"]
    small, qwen = [*speed, "--model", "llama", "moe"], [*speed, "--model", "qwen"]
    varied = ["attention=dot_product" if rehearsal else "attention=cudnn_flash_jax", "use_tokamax_gmm=false"]
    return {
        "imports": Command(3, ["-c", VERSIONS]),
        **{f"check-{name}": Command(13, [*check, *job.split(), *sizes]) for name, job in JOBS.items()},
        "tests": Command(6, [*pytest, "-m", "gpu_only", *gpu_tests]),
        "replay": Command(4, [*pytest, *replay]),
        "speed": Command(16, [*small, "--vary", *varied]),
        "torch": Command(11, [*small, "--only-torch", "--torch-python", sys.executable]),
        "qwen": Command(14, [*qwen, "--vary"]),
    }


def run(arguments: list[str], seconds: float, variables: dict[str, str]) -> Result:
    """Runs Python in a process group of its own, so that a part that overruns leaves nothing on the GPU."""
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        process = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=variables, process_group=0, **streams)
        try:
            code = process.wait(max(seconds, 0))
            verdict = f"FAILED with the code {code}" if code else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED: out of time"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return Result(verdict, time.monotonic() - start, "".join(log.readlines()[-LINES_KEPT:]))


def report(results: dict[str, Result], rehearsal: bool) -> str:
    lines = ["# A rehearsal on the CPU, with tiny sizes" if rehearsal else "# On a GPU", ""]
    lines += ["| Part | Result | Seconds |", "|---|---|--:|"]
    lines += [f"| {name} | {result.verdict} | {result.seconds:.0f} |" for name, result in results.items()]
    for name, result in results.items():
        lines += ["", f"## {name}", "", *(f"    {line}" for line in result.output.splitlines())]
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("report", type=Path, help="the Markdown file to write")
    parser.add_argument("--wheels", type=Path, help="a folder of wheels, which come before the machine's packages")
    parser.add_argument("--only", nargs="+", choices=parts(False, Path()), help="these parts share all of the time")
    parser.add_argument("--seconds", type=float, default=580, help="for everything (default: %(default)s)")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny sizes")
    options = parser.parse_args()
    wheels = sorted(map(str, options.wheels.absolute().glob("*.whl"))) if options.wheels else []
    if options.wheels and not wheels:
        parser.error(f"--wheels: {options.wheels} holds no wheel. docs/check.md says how to collect them.")
    end, results = time.monotonic() + options.seconds, {}
    try:
        options.report.write_text(report({}, options.rehearse))
    except OSError as error:
        parser.error(f"{options.report}: {error.strerror}")
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that the running part ends too.

    with tempfile.TemporaryDirectory() as scratch:
        chosen = parts(options.rehearse, Path(scratch))
        chosen = {name: part for name, part in chosen.items() if name in (options.only or chosen)}
        if wheels:
            install = ["-m", "pip", "install", "-q", "--no-index", "--no-deps", "--no-compile", "--no-cache-dir"]
            chosen = {"wheels": Command(3, [*install, "--target", f"{scratch}/site", *wheels])} | chosen
        folders = [str(ROOT / "src"), f"{scratch}/site", os.environ.get("PYTHONPATH", "")]
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
            "JAX_PLATFORMS": "cpu" if options.rehearse else "cuda,cpu",  # With no usable GPU, JAX then fails.
            "PYTHONUNBUFFERED": "1",
        }
        for name, part in chosen.items():
            waiting = sum(each.share for other, each in chosen.items() if other not in results)
            results[name] = run(part.arguments, (end - time.monotonic()) * part.share / waiting, variables)
            print(f"{name}: {results[name].verdict} ({results[name].seconds:.0f} s)", flush=True)
            options.report.write_text(report(results, options.rehearse))  # Now, in case the machine is taken away.
    sys.exit(any(result.verdict != "passed" for result in results.values()))


if __name__ == "__main__":
    main()
