import os
import pty
import re
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from maxtext import generate
from maxtext.errors import InputError, RunError, Stopped
from maxtext.evaluation.generation import choose
from maxtext.trainers.pre_train.start import load_params
from maxtext.trainers.pre_train.train import main
from tests.reference import decoder
from tests.utils.test_helpers import (
    TINY,
    arguments,
    column,
    maths,
    program,
    records,
    run_arguments,
    saved_steps,
    text_settings,
    tiny_config,
    train,
    write_documents,
)


def mean_loss(config, params, texts):
    documents = [np.array([256, *text.encode(), 257]) for text in texts]
    return np.concatenate([decoder.token_losses(config, params, document) for document in documents]).mean()


def test_tokens_weigh_the_same_in_any_micro_batch_and_in_any_eval_batch(tmp_path):
    texts, held_out = ["a", "nine byte"], ["b", "a much longer document", "cd"]
    settings = text_settings(tmp_path) | {
        "grain_train_files": write_documents(tmp_path / "train.jsonl", texts),
        "grain_eval_files": write_documents(tmp_path / "eval.jsonl", held_out),
        "packing": False,
        "num_epoch": 3,
        "steps": 3,
        "eval_interval": 2,
    }
    whole = train(tmp_path / "whole", **settings, per_device_batch_size=2)
    split = train(tmp_path / "split", **settings, per_device_batch_size=1, gradient_accumulation_steps=2)
    for name in ("learning/loss", "learning/raw_grad_norm", "learning/total_weights"):
        np.testing.assert_allclose(column(split, name), column(whole, name), rtol=1e-5)

    config = tiny_config()
    built = program(config)
    assert split[0]["learning/loss"] == pytest.approx(mean_loss(config, built.initial_params(), texts), rel=1e-5)
    wanted = mean_loss(config, load_params(built, str(tmp_path / "whole/run")), held_out)
    for rows in (whole, split):
        assert ["eval/avg_loss" in row for row in rows] == [True, False, True]
        assert (rows[2]["eval/avg_loss"], rows[2]["eval/total_weights"]) == (pytest.approx(wanted, rel=1e-5), 28)


@pytest.mark.cpu_only
@pytest.mark.slow
def test_accumulation_takes_the_memory_of_one_micro_batch():
    def scratch(steps):
        config = tiny_config(
            max_target_length=256, gradient_accumulation_steps=steps, rows_per_pass=4, scan_layers=True
        )
        return program(config).trace_train_step().lower().compile().memory_analysis().temp_size_in_bytes

    assert scratch(16) < 1.2 * scratch(1)


def test_bfloat16_trains_close_to_float32_and_writes_every_output(tmp_path, capsys):
    exact = train(tmp_path / "exact", enable_checkpointing=False)
    capsys.readouterr()
    outputs = {"enable_tensorboard": True, "profiler": "xplane", "profiler_steps": 2}
    rows = train(tmp_path, dtype="bfloat16", weight_dtype="bfloat16", rows_per_pass=2, **outputs)
    np.testing.assert_allclose(column(rows, "learning/loss"), column(exact, "learning/loss"), rtol=0.02)
    assert rows[-1]["learning/loss"] < rows[0]["learning/loss"] - 0.5
    assert rows[0]["learning/grad_norm"] == pytest.approx(min(1, rows[0]["learning/raw_grad_norm"]))

    number = r"\d+\.\d{3}"
    line = (
        rf"completed step: (\d), seconds: {number}, TFLOP/s/device: {number}, Tokens/s/device: {number}, "
        rf"total_weights: 128, loss: {number}, lm_loss: {number}, perplexity: {number}\n"
    )
    assert re.findall(line, capsys.readouterr().err) == list("012345")
    (events,) = (tmp_path / "run/tensorboard").glob("events.out.*")
    assert events.read_bytes().count(b"learning/ce_loss") == 6
    assert list((tmp_path / "run/tensorboard").rglob("*.xplane.pb"))


def test_main_needs_no_run_name_and_runs_twice(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        main((None, *arguments(**TINY)))
    assert len(list(tmp_path.glob("maxtext_output/*/checkpoints/5"))) == 2


def test_a_state_that_is_not_finite_is_never_saved(tmp_path):
    with pytest.raises(RunError, match=r"at step 1\. The first to go wrong is the update of embedding"):
        train(tmp_path, learning_rate=1e30, warmup_steps=1, checkpoint_period=1)
    assert saved_steps(tmp_path) == [0]
    assert np.isfinite(column(train(tmp_path), "learning/loss")).all()


def test_data_that_runs_out_saves_and_fails_and_another_epoch_continues(tmp_path):
    settings = text_settings(tmp_path, count=10)
    with pytest.raises(RunError, match=r"ran out after \d of 6 steps.*num_epoch"):
        train(tmp_path, **settings)
    assert saved_steps(tmp_path)[-1] == records(tmp_path)[-1]["step"] > 0
    assert maths(train(tmp_path, **settings, num_epoch=9)) == maths(train(tmp_path / "whole", **settings, num_epoch=9))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metrics_file": "/dev/null/metrics"}, "metrics_file"),
        ({"base_output_directory": "/dev/null/out"}, "base_output_directory"),
        ({"base_output_directory": "ftp://bucket"}, "ftp://bucket is not a local path"),
        ({"load_parameters_path": "nowhere"}, "load_parameters_path=nowhere holds no checkpoint"),
        ({"ici_fsdp_parallelism": 3}, "ici_fsdp_parallelism=3"),
    ],
)
def test_bad_settings_stop_the_run_before_it_starts(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, **settings)


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    words = [sys.executable, "-m", "maxtext.train", *run_arguments(tmp_path, enable_checkpointing=False)]
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError):  # How Linux says that the other end has closed.
            while True:
                shown += os.read(ours, 4096)
    assert process.returncode == 0
    assert b"tokens/s" in shown
    assert b"completed step" not in shown


def test_generate_recites_what_was_learnt(tmp_path, capsys):
    settings = text_settings(tmp_path) | {"num_epoch": 999, "steps": 60}
    settings["grain_train_files"] = write_documents(tmp_path / "one.jsonl", ["the quick brown fox"])
    train(tmp_path, **settings)
    generate.main([None, *run_arguments(tmp_path, **settings, prompt="the q")])
    assert capsys.readouterr().out == "the quick brown fox\n"
    with pytest.raises(InputError, match="no checkpoint"):
        generate.main([None, *run_arguments(tmp_path, **settings, run_name="other")])


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"strategy": "weighted"}, [0.1, 0.5, 0.15, 0.25]),
        ({"strategy": "topk", "top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"strategy": "nucleus", "nucleus_p": 0.8}, [0, 5 / 9, 1.5 / 9, 2.5 / 9]),
        ({"strategy": "nucleus", "nucleus_p": 1e-50}, [0, 1, 0, 0]),  # It is 0 in float32.
    ],
)
def test_sampling(settings, shares):
    config = tiny_config(**{f"decode_sampling_{key}": value for key, value in settings.items()})
    logits = jax.numpy.log(np.array([0.1, 0.5, 0.15, 0.25]))
    draws = jax.vmap(lambda key: choose(logits, config, key))(jax.random.split(jax.random.key(0), 4000))
    np.testing.assert_allclose(np.bincount(draws, minlength=4) / 4000, shares, atol=0.03)


def test_a_missing_wandb_is_refused_before_a_process_starts_for_each_gpu(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr("maxtext.runtime.per_gpu.ran_in_child_processes", lambda *_: True)
    with pytest.raises(InputError, match="pip install wandb"):
        main([None, *arguments(**TINY, enable_wandb=True)])


def test_evaluating_and_logging_change_nothing_in_training(tmp_path, monkeypatch):
    np.tile(np.arange(1, 10, dtype="<u2"), 3).tofile(tmp_path / "web.npy")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    sets = {"olmo_ppl_eval_files": tmp_path / "web.npy", "olmo_ppl_eval_interval": 1, "eos_token_id": 9}
    rows = train(tmp_path, **sets, enable_wandb=True, peak_device_tflops=0.5, checkpoint_period=4)
    for row, plain in zip(maths(rows), maths(train(tmp_path / "plain")), strict=True):
        assert {name: row[name] for name in plain} == plain
    assert ["eval/lm/web-validation/PPL" in row for row in rows] == [False] + [True] * 5
    assert [row["step"] for row in rows if "perf/checkpoint_save_seconds" in row] == [0, 4, 5]
    assert rows[3]["perf/mfu"] == pytest.approx(100 * rows[3]["perf/per_device_tflops_per_sec"] / 0.5)
    (log,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert log.read_bytes().count(b"eval/lm/web-validation/PPL") >= 5


def test_sigterm_in_an_evaluation_saves_at_once_and_the_resume_makes_it_up(tmp_path, monkeypatch):
    from maxtext.evaluation import evaluator

    after = evaluator.Evaluator.evaluate_due
    monkeypatch.setattr(
        evaluator.Evaluator, "evaluate_due", lambda *a: signal.raise_signal(signal.SIGTERM) or after(*a)
    )
    with pytest.raises(Stopped):
        train(tmp_path, eval_interval=9, eval_start_step=2, eval_steps=10**9, steps=3)
    assert saved_steps(tmp_path) == [0, 2]
    monkeypatch.undo()
    rows = train(tmp_path, eval_interval=9, eval_start_step=2, eval_steps=2, steps=3)
    assert [row.get("eval/total_weights") for row in rows] == [None, None, 2 * 64 * 32]


@pytest.mark.parametrize("content", ["my only copy of a book\n", '{"text": "a document"}\n'])
def test_metrics_file_never_overwrites_something_else(content, tmp_path):
    (tmp_path / "metrics.jsonl").write_text(content)
    with pytest.raises(InputError, match="something other than metrics"):
        train(tmp_path)
    assert (tmp_path / "metrics.jsonl").read_text() == content
