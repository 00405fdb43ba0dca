"""`check`, and the same comparison of kernels before `train` starts. end_to_end/test_check.py has the slow cases."""

import json
from dataclasses import replace

import jax.numpy as jnp
import pytest

from maxtext.check import main
from maxtext.errors import RunError
from maxtext.specs.hardware import chips
from maxtext.tools.check import speed, store
from maxtext.trainers.pre_train import kernel_check
from maxtext.trainers.pre_train.kernel_comparison import compare, relative_error
from tests.utils import faults
from tests.utils.test_helpers import TINY, arguments, program, run_arguments, tiny_config, train

ONLY_ATTENTION = {"attention": "blocked", "num_vocab_tiling": 1, "max_segments_per_seq": 4}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_a_sound_job_passes_and_an_existing_run_is_left_as_it_was(tmp_path, capsys):
    (tmp_path / "out/run/checkpoints").mkdir(parents=True)
    (tmp_path / "out/run/.lease").write_text("another job's")
    before = files(tmp_path / "out")
    main([None, *run_arguments(tmp_path / "out", report_file=tmp_path / "r.json", peak_device_tflops=0.5)])
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["passed"] is True and files(tmp_path / "out") == before
    assert [check["name"] for check in report["checks"]][1:] == ["tiled loss", "store", "steps"]
    # 6 FLOPs for each weight of a product, and half of 12 x width x length for causal attention.
    flops = 6 * (2 * (2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48) + 32 * 264) + 2 * 6 * 32 * 32
    assert report["mfu"] == pytest.approx(report["tokens_per_second_per_chip"] * flops / 0.5e12)
    assert "tokens/s a chip" in capsys.readouterr().out and "the same bits" in report["checks"][-1]["detail"]


def test_check_fails_on_attention_that_ignores_documents_and_still_reports(tmp_path, monkeypatch):
    faults.plant(monkeypatch.setattr, "attention", faults.ignores_segments)
    with pytest.raises(RunError, match="Set attention=dot_product") as caught:
        main([None, *run_arguments(tmp_path / "out", report_file=tmp_path / "r.json", **ONLY_ATTENTION)])
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["passed"], report["tokens_per_second_per_chip"], report["mfu"]) == (False, None, None)
    assert caught.value.exit_code == 1 and not (tmp_path / "out").exists()


def test_a_kernel_that_does_not_compile_is_a_failure_on_the_page(tmp_path, monkeypatch):
    faults.plant(monkeypatch.setattr, "attention", faults.refuses)
    with pytest.raises(RunError, match=r"does not compile .*no such tile.* Set attention=dot_product"):
        main([None, *run_arguments(tmp_path / "<b>", report_file=tmp_path / "r.html", **ONLY_ATTENTION)])
    page = (tmp_path / "r.html").read_text()
    assert "The check failed" in page and "no such tile" in page and "&lt;b&gt;" in page


def test_train_stops_before_step_0_on_a_wrong_gradient(tmp_path, monkeypatch):
    faults.plant(monkeypatch.setattr, "attention", faults.wrong_gradient)
    monkeypatch.setattr(kernel_check, "wanted", lambda program: True)
    with pytest.raises(RunError, match=r"the gradient of query is .* Set attention=dot_product"):
        train(tmp_path, dtype="bfloat16", **ONLY_ATTENTION)
    assert not files(tmp_path)


@pytest.mark.parametrize(
    ("platform", "asked", "wanted"), [("gpu", True, True), ("tpu", False, False), ("cpu", True, False)]
)
def test_train_compares_kernels_on_accelerators_unless_told_not_to(platform, asked, wanted):
    built = program(tiny_config(check_kernels=asked))
    built.tuning = replace(built.tuning, platform=platform)
    assert kernel_check.wanted(built) == wanted


def test_one_row_with_the_wrong_expert_shows(monkeypatch):
    faults.plant(monkeypatch.setattr, "grouped_matmul", faults.wrong_expert)
    built = program(tiny_config(dtype="bfloat16", **EXPERTS))
    (trial,) = (trial for trial in kernel_check.trials(built) if "grouped matmul" in trial.name)
    outcome = compare(trial, built)
    assert not outcome.passed and "from its reference" in outcome.detail


def test_the_error_is_that_of_the_array_or_a_fifth_of_the_worst_vectors():
    ones = jnp.ones((400, 4))
    assert relative_error(1.25 * ones, ones) == pytest.approx(0.25)
    assert relative_error(ones.at[7].set(0), ones) == pytest.approx(0.2)
    assert relative_error(ones.at[7, 1].set(jnp.nan), ones) == jnp.inf


def test_a_store_that_cannot_be_written_fails_by_name(tmp_path):
    (tmp_path / "file").touch()
    outcome = store.outcome(tiny_config(base_output_directory=tmp_path / "file", run_name="run"))
    assert not outcome.passed and "cannot write" in str(outcome) and "Set base_output_directory" in str(outcome)


@pytest.mark.cpu_only
def test_the_planned_speed_is_that_of_the_plan_command(tmp_path):
    from maxtext import plan

    plan.main([None, *arguments(**TINY, compile_topology="h100-1", report_file=tmp_path / "plan.json")])
    built = program(tiny_config())
    assert speed.planned_speed(built) is None
    built.chip = chips()["h100"]
    assert speed.planned_speed(built) == json.loads((tmp_path / "plan.json").read_text())["tokens_per_second_per_chip"]
