import json

import jax
import pytest

from maxtext import compare, sweep
from maxtext.checkpoint import manifest
from maxtext.configs import serialized
from maxtext.configs.pyconfig import initialize
from maxtext.data.cursors import TOKENS
from maxtext.errors import InputError
from maxtext.metrics import records
from maxtext.tools.sweep.results import RunResult, cost
from maxtext.trainers.pre_train import inputs, loop, remat_fallback
from maxtext.trainers.pre_train.run_setup import set_up_run
from maxtext.trainers.pre_train.stored_settings import with_stored_settings
from tests.utils.test_helpers import TINY, arguments, maths, text_settings, tiny_config, train, write_documents

FIXED = {key: value for key, value in TINY.items() if key != "learning_rate"}


def swept(folder, *words, **settings):
    common = arguments(**FIXED | settings, base_output_directory=folder, report_file=folder / "sweep.json")
    sweep.main([None, "base.yml", *common, *words])
    return json.loads((folder / "sweep.json").read_text())


def test_a_sweep_shares_its_step_ranks_goes_on_and_compares(tmp_path, monkeypatch, capsys):
    compiled, original = [], remat_fallback.compile_train_step
    monkeypatch.setattr(remat_fallback, "compile_train_step", lambda program: compiled.append(1) or original(program))
    found = swept(
        tmp_path, "--over", "learning_rate=1e-3,1e-2,1e30", "init_weights_seed=0,1", enable_checkpointing=False
    )
    assert len(compiled) == 1
    assert [run["settings"]["learning_rate"] for run in found["runs"]] == [1e-2, 1e-2, 1e-3, 1e-3, 1e30, 1e30]
    assert [(run["status"], run["value"]) for run in found["runs"][4:]] == [("diverged", None)] * 2
    assert not found["warnings"] and "the mean of 2 seeds" in capsys.readouterr().out

    (best,) = [run for run in found["runs"] if run["settings"] == {"learning_rate": 0.01, "init_weights_seed": 1}]
    alone = train(tmp_path / "alone", init_weights_seed=1)
    theirs = [json.loads(line) | {"run_name": "run"} for line in open(f"{best['run']}/metrics.jsonl")]  # noqa: SIM115
    assert maths(theirs) == maths(alone) and best["value"] == alone[-1]["learning/ce_loss"]

    monkeypatch.setattr(loop, "train", None)  # Nothing is left to train.
    again = swept(
        tmp_path, "--over=learning_rate=1e-3,1e-2", "--over", "init_weights_seed=0,1", enable_checkpointing=False
    )
    assert again["runs"] == found["runs"][:4]
    assert "the best learning_rate, 0.01, is at the edge" in capsys.readouterr().err

    compare.main([None, *(run["run"] for run in found["runs"]), f"report_file={tmp_path}/page.html"])
    said = capsys.readouterr().out
    assert said.split()[:3] == ["run", "init_weights_seed", "learning_rate"] and " diverged" in said
    assert f"At 768 tokens, {found['runs'][0]['run'].rpartition('/')[2]} is ahead" in said
    assert all(f'<svg class="{axis}"' in (tmp_path / "page.html").read_text() for axis in ("step", "tokens", "FLOPs"))


@pytest.mark.slow
def test_sizes_give_a_fit_from_the_best_of_each(tmp_path, monkeypatch):
    def finish(config, shared):
        flops = config.base_mlp_dim**2 * 1e12
        loss = 2 + 500 * flops**-0.2 + abs(config.learning_rate - 0.02)
        keeper = records.RunRecorder(config, config.run_directory, 0, lambda *_: None)
        keeper.write(
            0, {"eval/avg_loss": loss, "learning/loss": 9, "perf/total_petaflops": flops / 1e15, "perf/total_tokens": 9}
        )
        keeper.mark(records.FINISHED, "")
        keeper.close()

    monkeypatch.setattr(loop, "train", finish)
    monkeypatch.delitem(FIXED, "base_mlp_dim")
    grid = "run_name=sizes", "--over", "base_mlp_dim=8,16,32,64,128", "--over", "learning_rate=0.01,0.02,0.04"
    found = swept(tmp_path, *grid)
    assert (found["scaling"]["floor"], found["scaling"]["exponent"]) == pytest.approx((2, 0.2))
    assert found["scaling"]["next"]["loss"] == pytest.approx(2 + 500 * (256**2 * 1e12) ** -0.2)
    assert not found["warnings"]
    as_page = arguments(**FIXED, base_output_directory=tmp_path, report_file=tmp_path / "sweep.html")
    for _ in range(2):  # The second page replaces the first.
        sweep.main([None, *as_page, *grid])
    page = (tmp_path / "sweep.html").read_text()
    assert page.count("<tr>") == 1 + 5 * 3 and "The exponent is 0.200" in page
    with pytest.raises(InputError, match=r"trained with adam_b1=0\.9 "):
        swept(tmp_path, *grid, adam_b1=0.8)
    with pytest.raises(InputError, match="Did you mean eval/avg_loss"):
        swept(tmp_path, *grid, "--metric", "eval/avg_los")


def test_launch_gets_a_job_for_each_run(capsys):
    job = "run_name=grid model_name=qwen3-0.6b compile_topology=v6e-8 base_output_directory=gs://b"
    grid = ["--launch", "--cluster", "c", "--docker-image", "i", "--dry-run"]
    sweep.main(
        [None, *job.split(), "global_batch_size=8", "--over", "learning_rate_multipliers={mlp: 1},{mlp: 2}", *grid]
    )
    jobs = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    settings = [serialized.unpack(words[-1].split())[1] for words in jobs]
    assert [each["learning_rate_multipliers"] for each in settings] == ["{mlp: 1}", "{mlp: 2}"]
    assert len({words[words.index("--workload") + 1] for words in jobs}) == 2
    job = job.replace("compile_topology=v6e-8", "per_device_batch_size=1 --over compile_topology=h100-8,h100-16")
    sweep.main([None, *job.split(), *grid])
    jobs = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [words[words.index("--num-nodes") + 1] for words in jobs] == ["1", "2"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "Say what to vary"),
        ("--over", "--over: expected one argument"),
        ("--over learning_rate=1,,2", "a value for each key"),
        ("--over learning_rat=1,2", "Did you mean learning_rate"),
        ("--over learning_rate=1,fast", "learning_rate=fast"),
        ("--over learning_rate=0.1,1e-1", "twice"),
        ("--over steps=1,2", "steps is given twice"),
        ("--over run_name=a,b", "names its runs"),
        ("--over adamw_mask=[mlp],[nothing]", "matches no weight"),
        ("global_batch_size=4 --over rows_per_pass=2,3", "rows_per_pass=3"),
        ("--over global_batch_size=4,6", "Use 4 or 8"),
        ("--over adam_b1:adam_b2=0.9:0.9,0.8", "a value for each key"),
    ],
)
def test_a_bad_grid_trains_nothing(words, message, tmp_path):
    with pytest.raises(InputError, match=message):
        swept(tmp_path, *words.split())
    assert not [*tmp_path.iterdir()]


def test_a_runs_resolved_config_is_a_config_file(tmp_path):
    config = initialize(
        [None, "total_tokens=1M", "global_batch_size=8", "per_device_batch_size=2", "prompt=a: ${b}\nc"]
    )
    (tmp_path / records.CONFIG).write_text(records.config_text(config))
    assert initialize([None, tmp_path / records.CONFIG]) == config
    assert records.settings_of(tmp_path) == config.model_dump(mode="json")


@pytest.fixture
def recorded_only(monkeypatch):
    """Makes runs open their data and write their records, but compile nothing. Their z-loss reverses their order."""

    def finish(config, shared):
        job = set_up_run(with_stored_settings(config), jax.devices())
        found = inputs.of_start(config, False) | inputs.of_data(config, job.data.sources, job.evaluator.fingerprints)
        keeper = records.RunRecorder(job.program.config, config.run_directory, 0, lambda *_: None, {inputs.KEY: found})
        losses = {"eval/ce_loss": 3 - config.z_loss_multiplier, "eval/avg_loss": 3 + config.z_loss_multiplier}
        keeper.write(0, losses | {"learning/loss": 9, "perf/total_petaflops": 1, "perf/total_tokens": 9})
        keeper.mark(records.FINISHED, "")
        keeper.close()

    monkeypatch.setattr(loop, "train", finish)


def checkpoint_of(run, step):
    """Writes a step with only a manifest, whose checksums stand for its weights."""
    folder = run / "checkpoints" / str(step)
    for name in ("items", "manifest", "iter"):
        (folder / name).mkdir(parents=True)
    cursor = {TOKENS: 128 * (step + 1)}
    (folder / manifest.CURSOR).write_text(json.dumps(cursor))
    (folder / manifest.MANIFEST).write_bytes(
        manifest.sealed(manifest.describe(tiny_config(), {}, 4), {"w": step}, cursor)
    )
    (folder / "commit_success.txt").touch()
    return folder


@pytest.mark.parametrize("changed", ["training data", "held-out data", "data for web", "weights"])
def test_a_sweep_ranks_by_cross_entropy_and_reuses_no_run_whose_inputs_changed(tmp_path, recorded_only, changed):
    names = "training data", "held-out data", "data for web"
    files = {name: text_settings(tmp_path, 9, seed)["grain_train_files"] for seed, name in enumerate(names)}
    settings = text_settings(tmp_path) | {"grain_eval_files": files["held-out data"], "eval_interval": 9}
    settings |= {
        "eval_steps": 1,
        "eval_sets": f"web={files['data for web']}",
        "load_parameters_path": tmp_path / "parent",
    }
    checkpoint_of(tmp_path / "parent", 1)
    grid = "run_name=grid", "--over", "z_loss_multiplier=0,0.5"
    found = swept(tmp_path, *grid, **settings)
    assert (found["metric"], [run["value"] for run in found["runs"]]) == ("eval/ce_loss", [2.5, 3])
    assert swept(tmp_path, *grid, **settings) == found
    if changed == "weights":
        checkpoint_of(tmp_path / "parent", 2)
        assert swept(tmp_path, *grid, **settings | {"load_parameters_path": tmp_path / "parent/checkpoints/1"}) == found
    else:
        write_documents(files[changed], ["something else"])
    with pytest.raises(InputError, match=r"other weights \(step 1," if changed == "weights" else f"The {changed} of"):
        swept(tmp_path, *grid, **settings)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--over grain_train_files=a,b", "learning/ce_loss cannot rank runs that differ in grain_train_files"),
        ("--over z_loss_multiplier=0,1 --metric learning/loss", "differ in z_loss_multiplier"),
        ("eval_interval=1 grain_eval_files=b --over eval_steps=1,2", "differ in eval_steps"),
        ("eval_interval=1 grain_eval_files=b eval_steps=1 --over packing=true,false", "differ in packing"),
        ("eval_interval=1 grain_eval_files=b --over add_eos=true,false", "bits per byte"),
        ("anneal_tokens=256 --over load_full_state_path=p/checkpoints/1,p/checkpoints/3", "different steps"),
    ],
)
def test_runs_that_cannot_be_ranked_are_not_trained(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "anneal" in words:
        monkeypatch.delitem(FIXED, "steps")
    for step in (1, 3):
        checkpoint_of(tmp_path / "p", step)
    settings = {key: value for key, value in text_settings(tmp_path).items() if key not in words}
    with pytest.raises(InputError, match=message):
        swept(tmp_path, *words.split(), **settings)


def test_a_stored_loss_of_a_step_with_no_target_is_not_ranked(tmp_path, monkeypatch):
    def finish(config, shared):
        keeper = records.RunRecorder(config, config.run_directory, 0, lambda *_: None)
        for step, loss in enumerate([config.learning_rate, 0]):
            counts = {"learning/total_weights": 9 * bool(loss), "perf/total_petaflops": 1, "perf/total_tokens": 9}
            keeper.write(step, {"learning/ce_loss": loss} | counts)
        keeper.mark(records.FINISHED, "")
        keeper.close()

    monkeypatch.setattr(loop, "train", finish)
    assert [run["value"] for run in swept(tmp_path, "--over", "learning_rate=2,1")["runs"]] == [1, 2]


def test_a_higher_goodput_ranks_first():
    low, high = (cost([RunResult(None, records.FINISHED, value=value)], "perf/goodput") for value in (0.2, 0.9))
    assert high < low
