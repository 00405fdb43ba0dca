"""Compares our scores of SmolLM2-135M-Instruct (270 MB) with those of lm-evaluation-harness's transformers backend.

It needs the lm-eval extra here, and TORCH_PYTHON: the Python of an environment with lm-eval[hf] 0.4.13.
"""

import json
import os
import re
import subprocess

import numpy as np
import pytest

from end_to_end import harness_cases
from maxtext import write_task
from maxtext.errors import InputError
from tests.utils.test_helpers import arguments, command

pytestmark = pytest.mark.needs_lm_eval
MODEL = {"load_parameters_path": f"hf://{harness_cases.MODEL}", "dtype": "float32", "matmul_precision": "highest"}
MODEL["max_target_length"] = harness_cases.LENGTH
NAMES = ["endings", "shots", "rolling", "writing"]


def against_transformers(test):
    """Marks a test that compares with the harness's transformers backend."""
    on_request = pytest.mark.on_request("takes minutes, and needs lm-eval[hf] in the environment of TORCH_PYTHON")
    return on_request(pytest.mark.needs_torch(pytest.mark.needs_hub(harness_cases.MODEL)(test)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    harness_cases.write(folder, 30)
    return folder


@pytest.fixture(scope="module")
def theirs(folder):
    subprocess.run([os.environ["TORCH_PYTHON"], harness_cases.__file__, folder, "1", *NAMES], check=True)
    return json.loads((folder / "theirs.json").read_text())


@against_transformers
def test_eval_gives_their_scores(folder, theirs):
    write_task.main([None, "shots", folder / "written.jsonl", "--include_path", folder])
    tasks = {"eval_tasks": f"endings={folder}/endings.jsonl,shots={folder}/written.jsonl"}
    tasks["eval_sets"] = f"rolling={folder}/documents.jsonl"
    for more in (tasks, {"eval_tasks": f"shots={folder}/words.jsonl", "eval_num_fewshot": 2}):
        ended = command("maxtext.eval", *arguments(**MODEL | more, report_file=folder / "ours.json"))
        assert ended.returncode == 0, ended.stderr
        print(ended.stdout)
        for name, value in json.loads((folder / "ours.json").read_text()).items():
            if name.endswith(("acc", "acc_norm", "acc_stderr", "acc_norm_stderr", "/bits_per_byte")):
                _, task, metric = name.split("/")
                assert value == pytest.approx(theirs[task]["metrics"][f"{metric},none"], rel=1e-5), name


@against_transformers
def test_the_backend_gives_their_answers(folder, theirs):
    from maxtext.trainers.lm_eval_backend import MaxTextLM

    ours = harness_cases.evaluated(MaxTextLM(batch_size=3, **MODEL), folder, NAMES)
    assert ours["writing"]["answers"] == theirs["writing"]["answers"]
    for name in NAMES[:3]:
        found, wanted = (np.array(each[name]["answers"], float) for each in (ours, theirs))
        print(name, "differs by", np.max(abs(found - wanted) / np.maximum(abs(wanted), 1e-9)))
        # Near 0, their float32 is up to 3e-5 from transformers' float64.
        np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=3e-5)


@against_transformers
def test_the_harness_runs_as_a_command(folder, theirs):
    words = "--model_args", ",".join(arguments(**MODEL)), "--tasks", "endings", "--include_path", folder
    ended = command("maxtext.harness", *words)
    assert ended.returncode == 0, ended.stderr
    shown = re.search(r"\|acc +\|.*?\| *([\d.]+)\|", ended.stdout)[1]
    assert float(shown) == pytest.approx(theirs["endings"]["metrics"]["acc,none"], abs=1e-4)


@pytest.mark.parametrize(("task", "message"), [("rolling", "not multiple_choice"), ("ending", "Did you mean endings")])
def test_what_is_no_multiple_choice_task_is_not_written(folder, task, message):
    with pytest.raises(InputError, match=message):
        write_task.main([None, task, folder / "none.jsonl", "--include_path", folder])
