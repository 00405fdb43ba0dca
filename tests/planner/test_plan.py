import json
import random
import shlex
import statistics
import subprocess
import sys
from contextlib import suppress

import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError, RunError
from maxtext.metrics.records import RunRecorder
from maxtext.plan import main
from maxtext.planner.shape import shape_of
from maxtext.planner.trainer import plan
from maxtext.specs.hardware import topology
from maxtext.specs.model import model_spec
from tests.utils.test_helpers import GOLDENS

JOB = ["model_name=llama3.1-8b", "max_target_length=8192", "per_device_batch_size=2", "steps=1000"]


def planned(folder, *words):
    main([None, "base.yml", *words, f"report_file={folder}/plan.json"])
    return json.loads((folder / "plan.json").read_text())


ON_TPUS = json.loads((GOLDENS / "compiled_memory.json").read_text())
ON_H100S = json.loads((GOLDENS / "drawn_memory.json").read_text())


@pytest.mark.parametrize(
    ("jobs", "median", "worst"), [(ON_TPUS, 0.1, 0.2), (ON_H100S["3"], 0.05, 0.15)], ids=["tpu", "h100"]
)
def test_memory_against_the_compilers(jobs, median, worst):
    errors = []
    for job, compiled in jobs.items():
        config = initialize([None, *job.split()])
        slices = max(config.compile_topology_num_slices, 1)
        found = plan(config, shape_of(model_spec(config)), topology(config.compile_topology), slices)
        errors.append(abs(found.peak_bytes / compiled - 1))
        # On a device just too small for the compiler's program, it would not say "fits".
        assert found.analysis.memory_breakdown.with_margin_gb * 1e9 > compiled, job
    assert len(errors) >= 12 and statistics.median(errors) <= median and max(errors) <= worst


@pytest.mark.parametrize(
    ("mesh", "sharing"), [("ici_data_parallelism=2", 8), ("enable_diloco=true ici_diloco_parallelism=2", 4)]
)
def test_the_devices_of_a_replica_share_the_n_gram_table(mesh, sharing):
    model = "base_num_decoder_layers=2 use_ple_layer=true ple_embed_dim=64 ngram_vocab_size_base=1000000"
    config = initialize([None, *model.split(), *mesh.split()])
    found = plan(config, shape_of(model_spec(config)), topology("h100-8"), 1)
    # Each column of the embedding has a table whose rows are a prime just above the base.
    assert found.job.ngram_weights == pytest.approx(64e6 / sharing, rel=1e-3)


@pytest.mark.parametrize(
    ("recipe", "gib"),
    [
        ("llama3.1-70b-v6e-256", 23),
        ("llama3.1-405b-pipeline-v5p-256x3", 64),
        ("olmo35-tiny-v4-128", 28),
        ("olmo35-tiny-hero", 18),
    ],
)
def test_a_tpus_margin_covers_what_its_compiler_has_needed(recipe, gib, tmp_path, capsys):
    with suppress(RunError):
        main([None, f"runs/{recipe}.yml", f"report_file={tmp_path}/plan.json"])
    assert json.loads((tmp_path / "plan.json").read_text())["peak_bytes_with_margin"] > gib * 2**30
    assert "less sure" in capsys.readouterr().out


def test_the_figures_agree_with_each_other_and_count_chips_not_devices(tmp_path):
    facts = planned(tmp_path, *JOB, "compile_topology=tpu7x-8")
    assert facts["fits"]
    assert facts["tokens_per_second_per_chip"] == pytest.approx(8 * 2 * 8192 / facts["step_time_s"] / 4)
    flops = 6 * 7_504_658_432 + 6 * 32 * 32 * 256 * 4096
    assert facts["mfu"] == pytest.approx(facts["tokens_per_second_per_chip"] * flops / 2307e12)
    assert facts["days_by_cause"]["training"] == pytest.approx(1000 * facts["step_time_s"] / 86400)
    assert facts["chip_hours"] == pytest.approx(4 * 24 * sum(facts["days_by_cause"].values()))


def test_days_count_evaluations_saves_and_failures(tmp_path):
    job = [*JOB, "compile_topology=h100-1024", "steps=20000", "eval_interval=100", "eval_steps=30"]
    job += ["per_device_batch_size=1", "eval_global_batch_size=1024"]
    facts = planned(tmp_path, *job, "checkpoint_period=2000", "--restart-minutes=20", "--chip-hours-per-failure=2e3")
    days, step = facts["days_by_cause"], facts["step_time_s"]
    assert days["evaluations"] == pytest.approx(201 * 30 * step / 3 / 86400)
    # The same run, simulated: a failure undoes the stretch since the last checkpoint.
    draws, stretch, spent = random.Random(0), 86400 * (facts["days"] - days["failures"]) / 10, 0
    for _ in range(20_000):
        needed = stretch
        while (lasts := draws.expovariate(1024 / 2e3 / 3600)) < needed:
            spent, needed = spent + lasts, stretch + 20 * 60
        spent += needed
    assert facts["days"] == pytest.approx(10 * spent / 20_000 / 86400, rel=0.02)
    best = planned(tmp_path, *job)["best_checkpoint_period"]
    lower, at, higher = (planned(tmp_path, *job, f"checkpoint_period={n}")["days"] for n in (best // 2, best, 2 * best))
    assert lower > at < higher


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_save_takes_the_time_to_write_the_state_wherever_it_is_kept(tmp_path, offloaded):
    job = [*JOB, "compile_topology=h100-8", "async_checkpointing=false", "checkpoint_period=1000"]
    facts = planned(tmp_path, *job, f"optimizer_memory_host_offload={offloaded}")
    written = 8_030_261_248 * 12 / 8  # Each GPU's share of the float32 weights and both moments.
    assert 86400 * facts["days_by_cause"]["checkpoints"] == pytest.approx(2 + written / 0.2e9, rel=1e-3)


def test_a_measurement_calibrates_the_speed(tmp_path):
    job = [*JOB, "compile_topology=h100-16"]
    usual, kind = planned(tmp_path, *job), "NVIDIA H100 80GB HBM3"
    low, high = usual["tokens_per_second_per_chip_range"]
    assert low < usual["tokens_per_second_per_chip"] < high
    report = {"device_kind": kind, "tokens_per_second_per_chip": 40, "planned_tokens_per_second_per_chip": 50}
    (tmp_path / "check.json").write_text(json.dumps(report))
    (tmp_path / "endless.json").write_text(json.dumps(report | {"tokens_per_second_per_chip": float("inf")}))
    small = planned(tmp_path, *JOB, "compile_topology=h100-8")["step_time_s"]
    keeper = RunRecorder(
        initialize([None, *JOB]), tmp_path / "run", 0, lambda *_: None, {"device_kind": kind, "devices": 8, "slices": 1}
    )
    for step, seconds in enumerate([99, 9, *[small / 0.8] * 3]):
        keeper.write(step, {"learning/loss": 1, "perf/step_time_seconds": seconds, "perf/per_device_tokens": 16384})
    keeper.close()
    for source in ("check.json", "run"):
        found = planned(tmp_path, *job, f"--calibrate={tmp_path / source}")
        assert found["tokens_per_second_per_chip"] == pytest.approx(0.8 * usual["tokens_per_second_per_chip"])
    assert planned(tmp_path, *job, f"--calibrate={tmp_path}/run/metrics.jsonl")["step_time_s"] == pytest.approx(
        small / 0.8
    )
    for more, message in [
        (["compile_topology=v5p-64", f"--calibrate={tmp_path}/check.json"], "measured on NVIDIA H100"),
        (["per_device_batch_size=1", f"--calibrate={tmp_path}/run/metrics.jsonl"], "another batch"),
        ([f"--calibrate={tmp_path}/run/last_status.json"], "no report of a check"),
        ([f"--calibrate={tmp_path}/endless.json"], "no report of a check"),
        (["--restart-minutes=soon"], "above 0"),
    ]:
        with pytest.raises(InputError, match=message):
            planned(tmp_path, *job, *more)


def test_a_search_finds_a_command_that_fits_at_the_same_batch(tmp_path, capsys):
    job = [*JOB, "compile_topology=v5e-16", "compile_topology_num_slices=2", "run_name=it's a $name"]
    with pytest.raises(RunError, match="--search"):
        planned(tmp_path, *job, "remat_policy=minimal")
    facts = planned(tmp_path, *job, "remat_policy=minimal", "--search")
    speeds = [row["tokens_per_second_per_chip"] for row in facts["ranked"]]
    assert len(speeds) > 3 and speeds == sorted(speeds, reverse=True)
    assert capsys.readouterr().out.splitlines()[-1] == facts["command"]
    for row in facts["ranked"][:3]:
        words = shlex.split(row["command"])[4:]
        again = planned(tmp_path, *words)
        assert (again["tokens_per_step"], again["step_time_s"]) == (32 * 2 * 8192, row["step_time_s"])
        assert initialize([None, *words]).run_name == "it's a $name"


@pytest.mark.parametrize("name", ["h100-8", "v5p-8"])
def test_auto_keeps_as_much_as_fits(name):
    ladder = ["minimal_with_context", "save_dot_with_context_except_mlp", "custom context=device", "full"]

    def with_policy(rows, policy):
        config = initialize([None, *JOB, f"per_device_batch_size={rows}", *f"remat_policy={policy}".split()])
        return plan(config, shape_of(model_spec(config)), topology(name), 1)

    chosen = set()
    for rows in (1, 3, 6, 64):
        plans = [with_policy(rows, policy) for policy in ladder]
        wanted, found = next((each for each in plans if each.analysis.feasible), plans[-1]), with_policy(rows, "auto")
        assert (found.tuning, found.peak_bytes) == (wanted.tuning, wanted.peak_bytes)
        chosen.add(found.tuning.remat_policy)
    assert len(chosen) == 4


def test_a_search_keeps_the_ramp_up_and_the_held_out_batch(tmp_path):
    job = [*JOB, "compile_topology=v5p-16", "per_device_batch_size=8", "eval_interval=9", "eval_steps=2", "--search"]
    for more in ([], ["enable_rampup_batch_size=true"]):
        for row in planned(tmp_path, *job, *more)["ranked"]:
            config = initialize([None, *shlex.split(row["command"])[4:]])
            assert not config.eval_per_device_batch_size and (not more or config.per_device_batch_size == 8)


@pytest.mark.parametrize(("ici", "dcn", "message"), [(-1, -1, "not -1"), (3, 1, "3 replicas.*8 devices")])
def test_a_search_needs_whole_replicas(ici, dcn, message, tmp_path):
    sizes = f"ici_fsdp_parallelism=1 dcn_data_parallelism=1 ici_diloco_parallelism={ici} dcn_diloco_parallelism={dcn}"
    with pytest.raises(InputError, match=message):
        planned(tmp_path, *JOB, *sizes.split(), "compile_topology=h100-8", "enable_diloco=true", "--search")


def test_the_page_is_small_and_self_contained_and_loads_no_jax(tmp_path):
    words = ["model_name=llama3.1-405b", "compile_topology=h100-8", "compile_topology_num_slices=2048"]
    words += ["per_device_batch_size=1", "dcn_fsdp_parallelism=64", "run_name=<img>", f"report_file={tmp_path}/p.html"]
    command = [sys.executable, "-X", "importtime", "-m", "maxtext.plan", *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and " jax" not in result.stderr
    page = (tmp_path / "p.html").read_text()
    assert len(page) < 20_000 and '"devices": 16384' in page
    assert not any(text in page for text in ("<img", "http", "src="))


def test_a_chip_of_ones_own(tmp_path):
    figures = "memory_gib: 192\nbf16_tflops: 1307\nhbm_gb_per_s: 5300\nlink_gb_per_s: 448\n"
    (tmp_path / "mine.yml").write_text(figures)
    with pytest.raises(InputError, match="needs a positive scale_out_gb_per_s"):
        planned(tmp_path, *JOB, f"--chip={tmp_path}/mine.yml")
    (tmp_path / "mine.yml").write_text(figures + "scale_out_gb_per_s: 50\n")
    capacity = planned(tmp_path, *JOB, f"--chip={tmp_path}/mine.yml")["capacity_bytes_per_device"]
    assert capacity == pytest.approx(0.9 * 192 * 2**30)
    entry = "mine:\n  " + (figures + "scale_out_gb_per_s: 50\nplatform: GPU\nbest_matmul: 80").replace("\n", "\n  ")
    (tmp_path / "mine.yml").write_text(entry)
    with pytest.raises(InputError, match="best_matmul is a fraction"):
        planned(tmp_path, *JOB, f"--chip={tmp_path}/mine.yml")
    for key, value in (("cores_per_chip", 0), ("fp8_tflops", -1)):
        (tmp_path / "mine.yml").write_text(f"{figures}scale_out_gb_per_s: 50\n{key}: {value}")
        with pytest.raises(InputError, match=f"needs a positive {key}"):
            planned(tmp_path, *JOB, f"--chip={tmp_path}/mine.yml")


def test_train_refuses_a_model_that_is_only_for_planning():
    from maxtext.trainers.pre_train.train import main as train

    with pytest.raises(InputError, match="cannot be trained faithfully here: its norms differ"):
        train([None, "planning_only=its norms differ"])
