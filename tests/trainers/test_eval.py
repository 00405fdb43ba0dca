"""Named sets, tasks and `maxtext eval`, against the NumPy decoder of tests/reference."""

import itertools
import json
import math
import shutil
import time

import numpy as np
import pytest

from maxtext import eval as evaluate
from maxtext import generate
from maxtext.data.readers import megatron
from maxtext.errors import InputError
from maxtext.evaluation.requests import PackedRequests, Request, rolling
from maxtext.trainers.pre_train.start import load_params
from tests.reference import decoder
from tests.utils import formats
from tests.utils.families import check_prefixes
from tests.utils.test_helpers import (
    arguments,
    column,
    program,
    records,
    text_settings,
    tiny_config,
    train,
    write_documents,
)

BOS, EOS, LENGTH = 256, 257, 32
TEXTS = ["the cat sat", "é", "a dog ran on the mat and the cat sat on a mat and the dog ran and ran and sat", "x" * 32]
ITEMS = [
    {"context": "the cat", "choices": ["sat", "mat on a", "é"], "answer": 0},
    {"context": "a ", "choices": ["zz", "dog"], "answer": 1},
    {"context": "", "choices": ["the", "a"], "answer": 1},
    {"context": ["a dog", "a mat"], "choices": ["ran", "ran"], "answer": 0, "delimiter": "_"},
]
MODEL = {"attention_pattern": "LG", "sliding_window_size": 5}


def write_items(path, items):
    path.write_text("\ufeff" + "".join(json.dumps(item) + "\r\n\r\n" for item in items), "utf-8")
    return path


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains a run. Returns its folder, the keys of its set and task, and a reference for log-likelihoods."""
    folder = tmp_path_factory.mktemp("run")
    named = {"eval_sets": f"web={write_documents(folder / 'web.jsonl', TEXTS)}"}
    named["eval_tasks"] = f"quiz={write_items(folder / 'quiz.jsonl', ITEMS)}"
    train(
        folder,
        **text_settings(folder) | MODEL | named,
        eval_interval=4,
        checkpoint_period=2,
        eval_position_bounds="[1,16]",
    )
    config = tiny_config(**MODEL)
    params = load_params(program(config), str(folder / "run"))
    return folder, named, lambda ids: -decoder.token_losses(config, params, np.array(ids))


def scored(folder, **settings):
    evaluate.main([None, *arguments(report_file=folder / "report.json", **settings)])
    return json.loads((folder / "report.json").read_text())


def set_scores(likelihoods):
    text = ends = 0
    for ids in ([BOS, *text.encode()] for text in TEXTS):
        for start in range(1, len(ids), LENGTH):
            window = ids[: start + LENGTH][-LENGTH - 1 :]
            text += likelihoods(window)[-len(ids[start : start + LENGTH]) :].sum()
        ends += likelihoods([*ids[-LENGTH:], EOS])[-1]
    size = len("".join(TEXTS).encode())
    return {"eval/web/loss": -(text + ends) / (size + 4), "eval/web/bits_per_byte": -text / size / math.log(2)}


def task_scores(likelihoods, items, examples):
    scores = []
    for item, before in zip(items, examples, strict=True):
        contexts = item["context"] if isinstance(item["context"], list) else [item["context"]] * len(item["choices"])
        totals, delimiter, answer = [], item.get("delimiter", " "), item["answer"]
        for context, choice in zip(contexts, item["choices"], strict=True):
            whole = likelihoods([BOS, *(before + context + delimiter + choice).encode()])
            totals.append(whole[len((before + context).rstrip().encode()) :].sum())
        normalised = [total / len(choice) for total, choice in zip(totals, item["choices"], strict=True)]
        bits = (
            -totals[answer] / math.log(2) / (1 + contexts[answer].endswith(" ") + len(item["choices"][answer].encode()))
        )
        scores.append([np.argmax(totals) == answer, np.argmax(normalised) == answer, bits])
    names = [f"eval/quiz/{name}" for name in ("acc", "acc_norm", "answer_bits_per_byte")]
    errors = np.sqrt(np.var(scores, axis=0) / (len(items) - 1))
    return dict(zip(names + [f"{name}_stderr" for name in names], [*np.mean(scores, axis=0), *errors], strict=True))


def agree(found, wanted):
    assert {name: found[name] for name in wanted} == pytest.approx(wanted, rel=2e-5)


def test_a_run_scores_its_last_step_too_and_trains_as_without(run, tmp_path):
    folder, _, likelihoods = run
    rows = records(folder)
    assert [row["step"] for row in rows if "eval/quiz/acc" in row] == [0, 4, 5]
    agree(rows[5], set_scores(likelihoods) | task_scores(likelihoods, ITEMS, [""] * 4))
    assert column(train(tmp_path, **text_settings(tmp_path) | MODEL), "learning/loss") == column(rows, "learning/loss")


def test_the_commands_take_the_model_from_the_checkpoint(run, tmp_path, capsys):
    folder, named, likelihoods = run
    held_out = {"dataset_type": "grain", "grain_file_type": "jsonl", "grain_eval_files": folder / "text0.jsonl"}
    found = scored(tmp_path, load_parameters_path=folder / "run", **named | held_out, eval_per_device_batch_size=1)
    agree(found, set_scores(likelihoods) | task_scores(likelihoods, ITEMS, [""] * 4))
    assert f"{found['eval/quiz/acc']:.4f} ±" in capsys.readouterr().out and 0 < found["eval/ce_loss"] < 6
    generate.main([None, f"load_parameters_path={folder / 'run'}", "prompt=the", "max_new_tokens=1"])
    likeliest = max(range(256), key=lambda id: likelihoods([BOS, *b"the", id])[-1])
    assert capsys.readouterr().out == f"the{chr(likeliest)}\n"


def losses_by_position(likelihoods, bounds):
    """Returns the mean loss in each range of positions, for TEXTS cut into windows as in `set_scores`."""
    found = [[] for _ in range(LENGTH)]
    for ids in ([BOS, *text.encode()] for text in TEXTS):
        for start in range(1, len(ids), LENGTH):
            window = list(enumerate(likelihoods(ids[: start + LENGTH][-LENGTH - 1 :])))
            for position, likelihood in window[-len(ids[start : start + LENGTH]) :]:
                found[position].append(-likelihood)
        found[len(ids[-LENGTH:]) - 1].append(-likelihoods([*ids[-LENGTH:], EOS])[-1])
    ranges = itertools.pairwise([0, *bounds, LENGTH])
    return {f"eval/web/loss_at_{low}-{high - 1}": np.mean(np.concatenate(found[low:high])) for low, high in ranges}


def test_a_set_is_scored_by_the_position_in_each_packed_document(run, tmp_path, capsys):
    folder, named, likelihoods = run
    agree(records(folder)[5], losses_by_position(likelihoods, [1, 16]))
    found = scored(tmp_path, load_parameters_path=folder / "run", **named, eval_position_bounds="[3,31,64]")
    wanted = losses_by_position(likelihoods, [3, 31])
    agree(found, wanted)
    assert {name for name in found if "loss_at" in name} == set(wanted)
    assert "without effect here: [64] of eval_position_bounds" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"must rise. Write \[4, 8\]"):
        scored(tmp_path, load_parameters_path=folder / "run", **named, eval_position_bounds="[8,4]")


def test_generate_takes_no_notice_of_the_training_batch(run, four_devices):
    words = arguments(load_parameters_path=run[0] / "run", global_batch_size=3, prompt="the", max_new_tokens=1)
    four_devices(generate.main, [None, *words])


def test_the_harness_is_greedy_with_a_top_p_of_0(run):
    backend = pytest.importorskip("maxtext.trainers.lm_eval_backend", exc_type=ModuleNotFoundError)
    model = backend.MaxTextLM(load_parameters_path=run[0] / "run")
    *_, sampling = model._generation_options({"do_sample": True, "temperature": 1.0, "top_p": 0.0, "max_gen_toks": 4})
    assert sampling.decode_sampling_strategy == "greedy"


def test_examples_are_the_first_other_items(run, tmp_path):
    found = scored(tmp_path, load_parameters_path=run[0] / "run", eval_tasks=run[1]["eval_tasks"], eval_num_fewshot=1)
    agree(found, task_scores(run[2], ITEMS, ["a  dog\n\n", *["the cat sat\n\n"] * 3]))


def test_a_set_has_the_same_scores_in_every_format(run, tmp_path):
    ids = [np.array([BOS, *text.encode(), EOS], np.int32) for text in TEXTS]
    np.save(tmp_path / "a.npy", np.concatenate(ids))
    megatron.write(tmp_path / "a.idx", tmp_path / "a.bin", ids, 264)
    formats.arrayrecord(tmp_path / "a.array_record-00000-of-00001", TEXTS)
    formats.parquet(tmp_path / "unnamed", TEXTS)
    formats.jsonl(tmp_path / "a.jsonl.zstd", TEXTS)
    files = {"tokens": "a.npy", "mmap": "a.idx", "records": "a.array_record-*", "usual": "unnamed"}
    files["compressed"] = "a.jsonl.zstd"
    sets = ",".join(f"{name}={tmp_path / file}" for name, file in files.items())
    usual = {"dataset_type": "grain", "grain_file_type": "parquet"}
    found, wanted = scored(tmp_path, load_parameters_path=run[0] / "run", eval_sets=sets, **usual), set_scores(run[2])
    agree(found, {name.replace("web", other): value for name, value in wanted.items() for other in files})


def test_every_checkpoint_joins_the_runs_metrics_once(run, tmp_path, capsys):
    folder, named, likelihoods = run
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    settings = {"base_output_directory": tmp_path, "run_name": "run", "metrics_file": tmp_path / "metrics.jsonl"}
    settings |= {"eval_every_checkpoint": True, "eval_sets": named["eval_sets"].replace("web=", "other=")}
    (tmp_path / "run/.lease").write_text(json.dumps({"time": time.time()}))
    scored(tmp_path, **settings)
    assert records(tmp_path) == records(folder) and "Once it has ended" in capsys.readouterr().err
    events = [path.read_bytes() for path in tmp_path.glob("run/tensorboard/evaluations/*")]
    assert sum(content.count(b"eval/other/loss") for content in events) == 4

    (tmp_path / "run/.lease").unlink()
    shutil.rmtree(tmp_path / "run/checkpoints/2")
    scored(tmp_path, **settings)
    assert "scoring" not in capsys.readouterr().err
    for ours, theirs in zip(records(tmp_path), records(folder), strict=True):
        assert ours.items() >= theirs.items() and ("eval/other/loss" in ours) == (ours["step"] in (0, 2, 4, 5))
    assert ours["eval/other/loss"] == pytest.approx(set_scores(likelihoods)["eval/web/loss"], rel=2e-5)

    changed = scored(tmp_path, **settings | {"eval_sets": f"other={write_documents(tmp_path / 'b.jsonl', ['b'])}"})
    assert changed["eval/other/loss"] == pytest.approx(-likelihoods([BOS, 98, EOS]).mean(), rel=2e-5)
    scored(tmp_path, **settings, matmul_precision="default")
    assert "They are replaced" in capsys.readouterr().err
    with pytest.raises(InputError, match="has its own scores of web, on other data"):
        scored(tmp_path, **settings | {"eval_sets": f"web={tmp_path / 'b.jsonl'}"})


def test_a_jobs_file_means_the_weights_that_it_trained_and_not_those_that_it_began_with(run, tmp_path):
    folder, _, likelihoods = run
    job = {
        "base_output_directory": f"{tmp_path}/..",
        "run_name": f"{folder.name}/run",
        "eval_sets": {"web": [f"{folder}/web.jsonl"]},
    }
    (tmp_path / "job.yml").write_text(json.dumps(job | {"load_parameters_path": f"{folder}/run/checkpoints/0"}))
    evaluate.main([None, tmp_path / "job.yml", f"report_file={tmp_path}/a.json"])
    agree(json.loads((tmp_path / "a.json").read_text()), set_scores(likelihoods))
    with pytest.raises(InputError, match="checkpoints/1 holds no checkpoint"):
        evaluate.main([None, tmp_path / "job.yml", f"load_parameters_path={folder}/run/checkpoints/1"])


def test_scores_do_not_depend_on_the_mesh(run, tmp_path, four_devices):
    folder, named, likelihoods = run
    mesh = {"ici_tensor_parallelism": 2, "ici_context_parallelism": 2, "per_device_batch_size": 0.5}
    found = four_devices(scored, tmp_path, load_parameters_path=folder / "run", **named | mesh)
    agree(found, set_scores(likelihoods) | task_scores(likelihoods, ITEMS, [""] * 4))


@pytest.mark.parametrize("family", ["kimi_linear", "llama4_text"])
@pytest.mark.slow
def test_prefixes_are_shared_and_cached_as_transformers_computes_them(family):
    check_prefixes(family)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": 3}, "has the answer 3. Give an index from 0 to 2"),
        ({"answer": "A"}, "has the answer 'A'"),
        ({"answer": True}, "has the answer True"),
        ({"choices": []}, "has the choices"),
        ({"choices": ["a", 1]}, "has the choices"),
        ({"context": ["a"]}, "has the context"),
        ({"context": "\ud83d"}, "has the context"),
        ({"context": "x" * 30}, "needs a sequence of 34 tokens, and max_target_length is 32"),
    ],
)
def test_a_bad_item_is_named_with_its_line_before_training(change, message, tmp_path):
    path = write_items(tmp_path / "quiz.jsonl", [ITEMS[0], ITEMS[0] | change])
    with pytest.raises(InputError, match=f"quiz.jsonl, line 3, {message}"):
        train(tmp_path, **text_settings(tmp_path), eval_tasks=f"quiz={path}")
    assert not (tmp_path / "run").exists()


def test_what_makes_a_score_meaningless_gets_a_warning(tmp_path, capsys):
    from maxtext.evaluation.evaluator import Evaluator

    settings = text_settings(tmp_path) | {"eval_sets": f"seen={tmp_path}/text*"}
    path = write_items(tmp_path / "quiz", [{"context": "a", "choices": ["b", "b", " c"], "answer": 0}] * 30)
    Evaluator(program(tiny_config(**settings, eval_tasks=f"quiz={path}")))
    said = capsys.readouterr().err
    assert all(x in said for x in ("the first choice", "answer twice", "starts with a space"))


@pytest.mark.parametrize("seed", range(6))
def test_packing_scores_each_token_of_a_continuation_once_after_its_own_context(seed):
    random = np.random.default_rng(seed)
    contexts = [random.integers(99, size=random.integers(1, 20)) for _ in range(9)]
    asked = [Request(x, random.integers(99, size=random.integers(1, 12))) for x in contexts for _ in range(3)]
    asked += rolling(np.arange(70 + seed), 32)
    assert np.concatenate([x.continuation for x in asked[27:]]).tolist() == [*range(1, 70 + seed)]
    packed = PackedRequests(asked, [16, 32], shared=seed % 2 == 0, max_segments=0)
    rows, request_ids = packed.batch(0, len(packed.sequences))
    for number, (context, continuation) in enumerate(asked):
        own = request_ids == number
        row, last = own.nonzero()[0][0], rows.scored_positions[own][-1]
        seen = (rows.segments[row] == rows.segments[row, last]) & np.isin(
            rows.branches[row], [0, rows.branches[row, last]]
        )
        assert rows.targets[own].tolist() == continuation.tolist()
        assert rows.inputs[row, seen].tolist() == [*context, *continuation[:-1]]
        assert rows.positions[row, seen].tolist() == [*range(seen.sum())]
        assert rows.scored_positions[own].tolist() == seen.nonzero()[0][len(context) - 1 :].tolist()
