"""The planner's peak memory beside the compiler's, for the jobs of tests/goldens/compiled_memory.json.

    python benchmarks/planner_memory.py [--compile]

--compile first compiles each job again and records its peak, in about a minute a job. It needs the tpu and cuda extras.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RECORD = Path(__file__).parents[1] / "tests/goldens/compiled_memory.json"


def peak(command: str, job: str) -> int:
    with tempfile.TemporaryDirectory() as folder:
        words = [sys.executable, "-m", f"maxtext.{command}", *job.split(), f"report_file={folder}/report.json"]
        result = subprocess.run(words, capture_output=True, text=True)
        if not Path(folder, "report.json").exists():
            sys.exit(result.stderr)
        return json.loads(Path(folder, "report.json").read_text())["peak_bytes_per_device"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--compile", action="store_true")
    compiled = json.loads(RECORD.read_text())
    if parser.parse_args().compile:
        compiled = {job: peak("train_compile", job) for job in compiled}
        RECORD.write_text(json.dumps(compiled, indent=1) + "\n")
    errors = {job: peak("plan", job) / size - 1 for job, size in compiled.items()}
    for job, error in errors.items():
        print(f"{compiled[job] / 2**30:6.2f} GiB {error:+6.1%}  {job}")
    sizes = [abs(error) for error in errors.values()]
    print(f"{len(sizes)} jobs: median {statistics.median(sizes):.1%}, worst {max(sizes):.1%}")


if __name__ == "__main__":
    main()
