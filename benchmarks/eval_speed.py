"""Items a second of multiple-choice tasks, beside lm-evaluation-harness with its transformers backend, in float32.

    python -m benchmarks.eval_speed TORCH_PYTHON

TORCH_PYTHON has lm-eval[hf]. Both sides' times have the tokenizing in them, and ours are taken once it is compiled.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from end_to_end import harness_cases
from maxtext.checkpoint import weights_source
from maxtext.evaluation.evaluator import Evaluator
from maxtext.trainers.pre_train.inference import inference_program
from maxtext.trainers.pre_train.start import load_params
from maxtext.trainers.state import TrainState

ITEMS, BATCH_SIZES, TASKS = 96, (8, 32), [*harness_cases.SHAPES]


def main(torch_python: str, folder: str) -> None:
    harness_cases.write(folder, ITEMS)
    theirs: dict[str, float] = {}
    for size in BATCH_SIZES:
        subprocess.run(
            [torch_python, harness_cases.__file__, folder, str(size), *TASKS], check=True, capture_output=True
        )
        for name, found in json.loads(Path(folder, "theirs.json").read_text()).items():
            theirs[name] = max(theirs.get(name, 0), ITEMS / found["seconds"])
    files = ",".join(f"{name}={folder}/{name}.jsonl" for name in TASKS)
    words = [f"load_parameters_path=hf://{harness_cases.MODEL}", "dtype=float32", f"eval_tasks={files}"]
    config, source = weights_source.configured([None, *words], run_first=False)
    program = inference_program(config, embedded=True)
    params, began = load_params(program, source), time.perf_counter()
    evaluator = Evaluator(program, weights_only=True)
    opening = (time.perf_counter() - began) / len(TASKS)
    evaluator.compile()
    print("| Words of a context; of a choice; choices | Ours | Theirs, at its best | Ratio |\n|---|--:|--:|--:|")
    for name, shape in harness_cases.SHAPES.items():
        began = time.perf_counter()
        evaluator.evaluations[name].evaluate(TrainState(0, params, None), lambda: None)
        ours = ITEMS / (time.perf_counter() - began + opening)
        print(f"| {'; '.join(map(str, shape))} | {ours:.1f} | {theirs[name]:.1f} | {ours / theirs[name]:.2f} |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
