"""Runs a command of ours or of MaxText's, and measures it from outside."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

# MaxText and libtpu look for cloud services unless told not to.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "DECOUPLE_GCLOUD": "TRUE",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
MAXTEXT_KEYS = ["skip_jax_distributed_system=true", "enable_goodput_recording=false", "monitor_goodput=false"]
# No network, and its own processes: MaxText kills other programs' orphaned workers when it closes a data iterator.
ISOLATED = ["unshare", *(["-r"] if os.geteuid() else []), "-n", "-p", "-f", "--mount-proc"]


@dataclass
class Measurement:
    lines: list[tuple[float, str]]  # Each line of output, with the seconds since the start.
    cpu_seconds: float
    peak_mib: float


def ours(command: str, settings: Sequence[str]) -> Measurement:
    return _measure([sys.executable, "-m", f"maxtext.{command}", "base.yml", *settings])


def maxtext(python: str, command: str, settings: Sequence[str], **variables: str) -> Measurement:
    """`python` is that of an environment with maxtext[tpu]==0.2.7."""
    module = f"maxtext.trainers.pre_train.{command}"
    return _measure([str(Path(python).absolute()), "-m", module, *settings, *MAXTEXT_KEYS], **variables)


def _measure(command: Sequence[str], **variables: str) -> Measurement:
    """Each run starts in an empty folder, with an empty compilation cache."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        process = subprocess.Popen(
            [*ISOLATED, *command, f"base_output_directory={folder}/out", f"jax_cache_dir={folder}/cache"],
            cwd=folder,
            env=os.environ | OFFLINE | variables | {"PYTHONUNBUFFERED": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{''.join(line for _, line in lines[-20:])}")
    return Measurement(lines, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
