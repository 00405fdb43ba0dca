import json

import pytest

from maxtext import compare, sweep
from maxtext.configs import parcel
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.metrics import records
from maxtext.trainers.pre_train import fitting, loop
from tests.utils.test_helpers import TINY, arguments, maths, train

FIXED = {key: value for key, value in TINY.items() if key != "learning_rate"}


def swept(folder, *words, **settings):
    common = arguments(**FIXED | settings, base_output_directory=folder, report_file=folder / "sweep.json")
    sweep.main([None, "base.yml", *common, *words])
    return json.loads((folder / "sweep.json").read_text())


def test_a_sweep_shares_its_step_ranks_goes_on_and_compares(tmp_path, monkeypatch, capsys):
    compiled, original = [], fitting.compile_train_step
    monkeypatch.setattr(fitting, "compile_train_step", lambda program: compiled.append(1) or original(program))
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


def test_sizes_give_a_fit_from_the_best_of_each(tmp_path, monkeypatch):
    def finish(config, shared):
        flops = config.base_mlp_dim**2 * 1e12
        loss = 2 + 500 * flops**-0.2 + abs(config.learning_rate - 0.02)
        keeper = records.Keeper(config, config.run_directory, 0, lambda *_: None)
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
    settings = [parcel.unpack(words[-1].split())[1] for words in jobs]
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
        ("--over", "needs a value"),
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
