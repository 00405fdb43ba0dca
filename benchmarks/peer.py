"""Runs a command of ours, MaxText's or PyTorch's, and measures it from outside."""

import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from maxtext.checkpoint.frozen import frozen_sources
from maxtext.configs.pyconfig import initialize
from maxtext.convert.huggingface import config_json

# MaxText and libtpu look for cloud services unless told not to.
OFFLINE = {
    "JAX_PLATFORMS": "cpu",
    "DECOUPLE_GCLOUD": "TRUE",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_ACCELERATOR_TYPE": "v5e-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}
STEP = "completed step: "
MAXTEXT_KEYS = ["skip_jax_distributed_system=true", "enable_goodput_recording=false", "monitor_goodput=false"]
# No network, and its own processes: MaxText kills other programs' orphaned workers when it closes a data iterator.
ISOLATED = ["unshare", *(["-r"] if os.geteuid() else []), "-n", "-p", "-f", "--mount-proc"]


@dataclass
class Measurement:
    lines: list[tuple[float, str]]  # Each line of output, with the seconds since the start.
    cpu_seconds: float
    peak_mib: float

    @property
    def steps(self) -> list[float]:
        return [seconds for seconds, line in self.lines if STEP in line]

    @property
    def step_seconds(self) -> float:
        """The first gap has warm-up in it, and the last is cut short in a trainer that logs one step late."""
        return statistics.median(later - earlier for earlier, later in itertools.pairwise(self.steps[1:-1]))


@dataclass
class Command:
    words: list[str]  # In these, /{folder} stands for a new temporary folder.
    variables: dict[str, str]

    @contextmanager
    def started(self) -> Iterator[subprocess.Popen[str]]:
        """Starts the command as a process group of its own, and kills what is left of that at the end."""
        with tempfile.TemporaryDirectory() as folder:
            process = subprocess.Popen(
                [word.replace("/{folder}", folder) for word in self.words],
                cwd=folder,
                env=os.environ | OFFLINE | self.variables | {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": ""},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                start_new_session=True,
            )
            try:
                yield process
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()

    def run(self) -> Measurement:
        start = time.perf_counter()
        with self.started() as process:
            lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(self.words)} failed:\n{''.join(line for _, line in lines[-20:])}")
        return Measurement(lines, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def ours(command: str, settings: Sequence[str], cache: str = "", **variables: str) -> Command:
    """Without a `cache` folder, each run starts with an empty one."""
    return Command([sys.executable, "-m", f"maxtext.{command}", "base.yml", *settings, *_places(cache)], variables)


def maxtext(python: str, command: str, settings: Sequence[str], cache: str = "", **variables: str) -> Command:
    """`python` is that of an environment with maxtext[tpu]==0.2.7."""
    module = f"maxtext.trainers.pre_train.{command}"
    words = [str(Path(python).absolute()), "-m", module, *settings, *MAXTEXT_KEYS, *_places(cache)]
    return Command([*ISOLATED, *words], variables | {"PYTHONPATH": ""})  # Our package has the same name.


def pytorch(python: str, settings: Sequence[str], compiled: bool, cache: str = "") -> Command:
    """`python` is that of an environment with torch and transformers. It trains the model of our `settings`."""
    config = initialize([None, *settings])
    job = config.model_dump(include={"steps", "max_target_length", "per_device_batch_size", "dtype", "quantization"})
    job |= config.model_dump(include={"gradient_accumulation_steps", "weight_dtype"})
    job |= {"model": config_json.describe(config).fields, "compiled": compiled, "gpu": config.hardware == "gpu"}
    for teacher in frozen_sources(config):
        job |= config.model_dump(include={"distill_alpha", "distill_temperature"})
        job["teacher"] = config_json.describe(teacher.config).fields
    command = [
        str(Path(python).absolute()),
        str(Path(__file__).absolute().with_name("torch_steps.py")),
        json.dumps(job),
    ]
    return Command(command, {"TORCHINDUCTOR_CACHE_DIR": cache or "cache", "HF_HUB_OFFLINE": "1"})


def _places(cache: str) -> list[str]:
    return ["base_output_directory=/{folder}/out", f"jax_cache_dir={cache or '/{folder}/cache'}"]
