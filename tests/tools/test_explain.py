"""Plants the causes of a spike in small runs, and checks that `explain` tells each from the others."""

import json
import math
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from maxtext import explain
from maxtext.errors import Diverged, InputError
from maxtext.tools.explain import agreement, outliers
from maxtext.tools.explain.continuation import with_skipped
from maxtext.tools.explain.page import _shade
from maxtext.trainers.pre_train import train as train_command
from tests.utils.hosts import Hosts
from tests.utils.test_helpers import column, records, text_settings, train, write_documents

JUNK_STEPS = [30, 31]
JUNK = ["<script>alert(%d)</script>\x1b[2J&Q", "</pre><img src=%d onerror=X>#~^Z"]  # 31 bytes fill a sequence.


def documents(folder, junk=True):
    """Writes one document for each sequence. The second file is all that JUNK_STEPS read, and is half junk."""
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(["the", "cat", "sat", "mat"], 8)) for _ in range(240)]
    bad = [JUNK[n // 2 % 2] % n if n % 2 else texts[120 + n] for n in range(8)] if junk else texts[120:128]
    for name, part in {"a": texts[:120], "b": bad, "c": texts[128:]}.items():
        write_documents(folder / f"{name}.jsonl", part)
    data = {"dataset_type": "grain", "grain_file_type": "jsonl", "grain_train_files": folder / "[abc].jsonl"}
    data |= {"tokenizer_type": "bytes", "enable_data_shuffling": False}
    return data | {"steps": 36, "checkpoint_period": 8, "warmup_steps": 0, "learning_rate_final_fraction": 1}


def explained(folder, step, *words):
    report = folder / "report.json"
    explain.main([None, folder / "run", "--step", step, f"report_file={report}", *words])
    return json.loads(report.read_text())


def gone_on(found, *words):
    """Runs the command that an explanation gives, and returns the new run's records."""
    program, name, *given = shlex.split(found["command"])
    assert (program, name) == ("maxtext", "train")
    train_command.main([None, *given, *words])
    (run_name,) = (word.removeprefix("run_name=") for word in given if word.startswith("run_name="))
    return records(Path(given[0]).parents[1] / run_name)


def contents(folder):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture(scope="module")
def junk_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("junk data")
    return folder, train(folder, **documents(folder))


@pytest.mark.slow
def test_junk_data_is_found_and_the_command_goes_on_without_it(junk_run, capsys):
    folder, logged = junk_run
    before = contents(folder / "run"), (folder / "metrics.jsonl").read_bytes()
    found = explained(folder, 30, f"report_file={folder}/page.html")
    assert (contents(folder / "run"), (folder / "metrics.jsonl").read_bytes()) == before
    assert (found["reproduced"], found["largest_gap"], found["cause"]) == (True, 0, "data")
    assert found["skipped_steps"] == JUNK_STEPS

    worst = {(each["file"], each["place"], each["text"]) for each in found["documents"][:2]}
    assert worst == {(f"{folder}/b.jsonl", "document 2", JUNK[0] % 1), (f"{folder}/b.jsonl", "document 4", JUNK[1] % 3)}
    # The step's loss, which the trainer has logged, is the mean over the targets of its documents.
    losses, targets = (column(found["documents"], name) for name in ("loss", "targets"))
    assert sum(targets) == logged[30]["learning/total_weights"]
    assert np.average(losses, weights=targets) == pytest.approx(logged[30]["learning/ce_loss"], rel=1e-5)

    printed, page = capsys.readouterr().out, (folder / "page.html").read_text()
    assert "\x1b" not in printed + page and r"</script>\x1b[2J" in printed and found["command"] in printed
    assert "<script" not in page and "<img" not in page and "&lt;script&gt;alert(1)" in page

    onward = {row["step"]: row["learning/ce_loss"] for row in gone_on(found)}
    assert [onward[step] for step in range(25, 30)] == column(logged[25:30], "learning/ce_loss")
    assert max(onward[step] for step in range(30, 36)) < onward[29] + 0.2 < logged[30]["learning/ce_loss"] - 1
    assert (contents(folder / "run"), (folder / "metrics.jsonl").read_bytes()) == before


@pytest.mark.slow
def test_a_rate_that_is_too_high_is_told_from_bad_data(tmp_path):
    settings = documents(tmp_path, junk=False) | {"learning_rate_schedule_steps": 36}
    train(tmp_path, **settings | {"steps": 25})
    train(tmp_path, **settings | {"learning_rate": 0.5})
    found = explained(tmp_path, 28)  # The replay crosses the restart, and takes the rate that each step had.
    assert (found["reproduced"], found["cause"], found["spike_first_step"]) == (True, "optimization", 26)
    assert found["replayed_from_step"] < 25
    updates = {each["layer"]: each["began"] for each in found["layers"] if each["metric"] == "update_norm"}
    assert updates == {0: 25, 1: 25}
    assert max(column(gone_on(found, "learning_rate=0.01"), "learning/ce_loss")) < found["logged_loss"] - 1


def train_with_a_flipped_bit(folder, name, bit, **settings):
    """Trains on four replicas. After step 28, a bit flips in the last device's copy of one of the weights `name`."""
    import jax

    from maxtext.trainers.pre_train.stepper import Stepper

    step = Stepper.step

    def faulty(stepper, number, batch):
        stats = step(stepper, number, batch)
        if number == 28:
            weights = stepper.state.params[name]
            copies = {shard.device: np.array(shard.data) for shard in weights.addressable_shards}
            values = [*copies.values()][-1]
            # An embedding's exponent can grow only from 2 on, and the space is the most frequent token.
            row = values[ord(" ")] if name == "embedding" else values
            row.view(np.uint32)[np.abs(row).argmax() if name == "embedding" else row.argmin()] ^= 1 << bit
            placed = [jax.device_put(copy, device) for device, copy in copies.items()]
            stepper.state.params[name] = jax.make_array_from_single_device_arrays(
                values.shape, weights.sharding, placed
            )
        return stats

    mesh = {"ici_data_parallelism": 4, "per_device_batch_size": 1, "save_checkpoint_on_completion": False, "steps": 32}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stepper, "step", faulty)
        return train(folder, **documents(folder, junk=False) | mesh | settings)


@pytest.mark.slow
def test_a_flipped_bit_is_found_on_the_jobs_mesh_and_on_a_smaller_one(tmp_path, four_devices):
    four_devices(train_with_a_flipped_bit, tmp_path, "embedding", 27, record_internal_nn_metrics=True)
    for found in (four_devices(explained, tmp_path, 29), explained(tmp_path, 29)):
        assert (found["reproduced"], found["cause"], found["first_difference"]["step"]) == (False, "hardware", 29)
        assert {each["began"] for each in found["layers"] if each["metric"] == "activation_rms"} == {29}
        assert found["logged_loss"] > found["replayed_loss"] + 0.1
        assert found["skipped_steps"] == [] and "checkpoints/24" in found["command"]


@pytest.mark.on_request("it compiles the step for four devices twice")
def test_the_jobs_own_mesh_shows_a_flip_that_is_within_rounding(tmp_path, four_devices):
    four_devices(train_with_a_flipped_bit, tmp_path, "final_norm.scale", 14)
    found = four_devices(explained, tmp_path, 31)
    difference = found["first_difference"]
    assert found["cause"] == "hardware" and difference["logged"] == pytest.approx(difference["replayed"], rel=1e-3)


@pytest.mark.on_request("the planted causes cover most of it")
def test_a_step_that_was_not_finite_is_explained(tmp_path, four_devices):
    with pytest.raises(Diverged, match="step 29"):
        four_devices(train_with_a_flipped_bit, tmp_path, "final_norm.scale", 30)
    found = explained(tmp_path, 29)
    assert (found["reproduced"], found["cause"], found["logged_loss"]) == (False, "hardware", None)


@pytest.mark.slow
def test_changed_data_is_not_blamed_on_the_hardware(junk_run, tmp_path):
    shutil.copytree(junk_run[0] / "run", tmp_path / "run")
    files = documents(tmp_path, junk=False)["grain_train_files"]
    found = explained(tmp_path, 30, f"grain_train_files={files}")
    assert (found["reproduced"], found["cause"], found["command"]) == (False, "changed_data", None)


@pytest.mark.slow
def test_a_damaged_checkpoint_is_named_with_the_argument_that_avoids_it(junk_run, tmp_path):
    shutil.copytree(junk_run[0] / "run", tmp_path / "run")
    for file in filter(Path.is_file, (tmp_path / "run/checkpoints/24/items").rglob("d/*")):
        file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(InputError, match=r"checkpoints/24.* Restore it, or give another --checkpoint\.$"):
        explained(tmp_path, 30, "--checkpoint", 24)


@pytest.mark.on_request("it trains another run, and replays it seven times")
def test_a_changed_mixture_plug_in_or_teacher_is_not_blamed_on_the_hardware(junk_run, tmp_path, capsys):
    mixture, plugin = tmp_path / "mixture.json", tmp_path / "plugin.py"
    sources = {name: {"path": str(junk_run[0] / f"{name}.jsonl"), "weight": 0.5} for name in "ac"}
    mixture.write_text(json.dumps(sources))
    shutil.copy(Path(__file__).parents[2] / "examples/activation_penalty/plugin.py", plugin)
    settings = {"dataset_type": "grain", "grain_file_type": "jsonl", "tokenizer_type": "bytes", "steps": 7}
    settings |= {"grain_train_mixture_config_path": mixture, "distill_teacher_path": junk_run[0] / "run"}
    settings |= {"plugins": f"[{plugin}]", "feed_forward_type": "penalized"}
    train(tmp_path, **settings, checkpoint_period=4, save_checkpoint_on_completion=False)

    def check(cause, changed, *words):
        for step, checkpoint in ((3, 0), (6, 4)):  # Only the first has a checkpoint after it.
            found = explained(tmp_path, step, "--checkpoint", checkpoint, f"plugins=[{plugin}]", *words)
            assert (found["reproduced"], found["cause"]) == (False, cause)
            assert f"differs from the run in the {changed}." in capsys.readouterr().out

    assert explained(tmp_path, 6, f"plugins=[{plugin}]")["reproduced"]
    check("changed_settings", "frozen model", f"distill_teacher_path={junk_run[0]}/run/checkpoints/0")
    (tmp_path / "other.json").write_text(json.dumps(sources | {"a": sources["a"] | {"weight": 0.1}}))
    check("changed_data", "mixture weights", f"grain_train_mixture_config_path={tmp_path}/other.json")
    plugin.write_text(plugin.read_text().replace("jax.nn.relu(", "2 * jax.nn.relu("))
    check("changed_settings", "plug-in code")


@pytest.mark.on_request("it replays twice more")
def test_an_ordinary_step_is_no_spike_and_a_later_one_leads_back_to_the_junk(junk_run):
    folder, _ = junk_run
    found = explained(folder, 27, "--checkpoint", 24)
    assert (found["reproduced"], found["cause"], found["replayed_from_step"]) == (True, "no_spike", 25)
    found = explained(folder, 31)
    assert (found["spike_first_step"], found["skipped_steps"]) == (30, JUNK_STEPS)
    assert {each["text"] for each in found["documents"][:4]} == {JUNK[n // 2 % 2] % n for n in (1, 3, 5, 7)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "required: --step"),
        ("--step 36", "last step that .* has logged is 35"),
        ("--step 30 --checkpoint 32", "The last are 0, 8, 16, 24"),
        ("--step 30 --rewind 1", "has had 0 rewind"),
        ("--step 30 learning_rate=1", "learning_rate .* is not for explain"),
        ("--step 30 remat_polcy=full", "Did you mean remat_policy"),
        ("--step 30 report_file=a.txt", "End the name in .html or .json"),
    ],
)
def test_mistakes_are_refused(junk_run, words, message):
    with pytest.raises(InputError, match=message):
        explain.main([None, junk_run[0] / "run", *words.split()])


def test_a_folder_must_be_a_run_and_cannot_choose_plugins(tmp_path):
    with pytest.raises(InputError, match="has no resolved_config"):
        explain.main([None, tmp_path, "--step", 3])
    (tmp_path / "resolved_config.yml").write_text("plugins: [mine.py]\n")
    with pytest.raises(InputError, match=r"add plugins=\[mine.py\]"):
        explain.main([None, tmp_path, "--step", 3])


@pytest.mark.parametrize(
    ("given", "steps", "sizes", "expected"),
    [
        ("", range(10, 13), {0: 4}, "10-12"),
        ("2-3,20-21", range(10, 13), {0: 4}, "2-3,10-12,17-18"),  # The batches of steps 13 to 19 come 3 steps sooner.
        ("10,12-13", range(10, 13), {0: 4}, "10-15"),  # Those steps passed over 3 batches, and read 3.
        ("", range(10, 13), {0: 4, 11: 8}, "10-14"),  # 4 + 8 + 8 sequences, in batches of 4.
    ],
)
def test_the_skipped_batches_join_those_of_the_run(given, steps, sizes, expected):
    assert with_skipped(given, steps, sizes) == expected


def test_a_spike_is_found_in_noise_and_through_a_pause():
    noise = np.random.default_rng(0).normal(0, 0.03, 250)
    losses = {step: 3 + 4 / (1 + step / 10) + x for step, x in enumerate(noise)}
    assert not any(point.is_high for point in outliers.of_loss(losses, 249).values())
    curve = outliers.of_loss(losses | {190: 5.0, 200: 4.0, 203: 4.0, 204: math.inf}, 204)
    assert [outliers.onset(curve, step) for step in (190, 201, 204)] == [190, None, 200]


def test_a_layer_that_is_not_finite_has_the_darkest_cell():
    curve = outliers.of_layer("grad_norm", dict(enumerate([1, 1, 1, 1, 1, 3, math.inf, math.nan])))
    assert [_shade(curve[step]) for step in range(4, 8)] == [0, 0.5, 1, 1]


def test_a_lasting_rise_hides_no_later_spike():
    values = {step: 2.0 if step < 50 else 5.0 for step in range(150)} | {140: 15.0}
    assert [outliers.onset(outliers.of_loss(values, step), step) for step in (120, 140)] == [50, 140]
    curve = outliers.of_layer("grad_norm", values)
    assert [outliers.onset(curve, step) for step in (60, 120, 140)] == [50, None, 140]


@pytest.mark.parametrize(
    ("gaps", "exact", "expected"),
    [
        ([0] * 8 + [1e-7], range(9), (8, True, True)),
        ([0] * 8 + [1e-7], (), None),  # Another mesh can agree for a while by chance.
        ([0] * 2 + [1e-7], range(9), None),
        ([1e-7, 1e-7, 1e-6, 1e-2], (), (3, False, True)),
        ([1e-7, 1e-6, 1e-5, 5e-4, 1e-2], (), (4, False, False)),
    ],
)
def test_a_fault_is_told_from_rounding(gaps, exact, expected):
    replayed = {step: {"loss": 1 + gap} for step, gap in enumerate(gaps)}
    found = agreement.compare({"loss": dict.fromkeys(replayed, 1.0)}, replayed, {"loss": 1e-3}, exact).difference
    assert (found and (found.step, found.after_exact, found.sudden)) == expected


@pytest.mark.on_request("it trains another run")
def test_a_rewound_run_replays_what_it_read_and_what_it_undid(tmp_path):
    logged = train(tmp_path, **documents(tmp_path), rewind_on_spikes=True, spike_min_steps=2)
    assert max(column(logged[28:], "learning/ce_loss")) < 1
    for step in (30, 34):  # The second replay passes a checkpoint that has the skipped batches in its settings.
        found = explained(tmp_path, step)
        assert (found["reproduced"], found["cause"]) == (True, "no_spike")
        assert set(column(found["documents"], "file")) == {f"{tmp_path}/c.jsonl"}
    found = explained(tmp_path, 30, "--rewind", 1)
    assert (found["reproduced"], found["cause"], found["skipped_steps"]) == (True, "data", JUNK_STEPS)
    assert set(column(found["documents"][:2], "text")) == {JUNK[0] % 1, JUNK[1] % 3}


@pytest.mark.on_request("it trains another run")
def test_junk_that_a_phase_brings_is_named_by_its_source_and_loses_that_phase(tmp_path):
    settings = documents(tmp_path, junk=False)
    junk = write_documents(tmp_path / "junk.jsonl", [JUNK[0] % (n % 10) for n in range(99)])
    sources = {
        "web": {"path": str(settings.pop("grain_train_files")), "weight": 1},
        "crawl": {"path": str(junk), "weight": 0},
    }
    (tmp_path / "mixture.json").write_text(json.dumps(sources))
    settings |= {"mixture_phases": "[{step: 30, weights: {crawl: 1}}, {step: 32, weights: {web: 1}}]"}
    train(tmp_path, **settings, grain_train_mixture_config_path=tmp_path / "mixture.json")
    found = explained(tmp_path, 30)
    assert (found["reproduced"], found["cause"], found["documents"][0]["source"]) == (True, "data", "crawl")
    assert max(column(gone_on(found), "learning/ce_loss")) < found["logged_loss"] - 1


RAMP = {"enable_rampup_batch_size": True, "per_device_batch_size_start": 1, "per_device_batch_size_increment": 1}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16, "decoder_block": "mixtral"}
JOBS = {
    "ramp-up": RAMP | {"global_rampup_samples": 20, "per_device_batch_size": 2},
    "experts": EXPERTS | {"ici_expert_parallelism": 2, "load_balance_loss_weight": 0.01},
    "pipeline": {"ici_pipeline_parallelism": 2, "ici_tensor_parallelism": 2, "gradient_accumulation_steps": 2},
    "synthetic": {"dataset_type": "synthetic", "grain_train_files": "", "dtype": "bfloat16"},
}


@pytest.mark.on_request("each case compiles for two meshes")
@pytest.mark.parametrize("job", JOBS)
def test_one_device_replays_a_job_of_four(tmp_path, four_devices, job):
    settings = text_settings(tmp_path, 400) | {"per_device_batch_size": 1, "steps": 8} | JOBS[job]
    logged = four_devices(train, tmp_path, **settings)[7]
    found = explained(tmp_path, 7)
    assert found["reproduced"] and found["replayed_loss"] == pytest.approx(logged["learning/ce_loss"], rel=1e-2)
    assert all(each["text"] for each in found["documents"])


@pytest.mark.on_request("it compiles for four devices")
def test_each_diloco_replica_scores_its_own_documents(tmp_path, four_devices):
    diloco = {"enable_diloco": True, "dcn_diloco_parallelism": 2, "diloco_sync_period": 12, "per_device_batch_size": 1}
    logged = four_devices(train, tmp_path, **documents(tmp_path) | diloco)
    found = four_devices(explained, tmp_path, 30)
    assert (found["reproduced"], found["cause"], found["skipped_steps"]) == (True, "data", JUNK_STEPS)
    assert np.mean(column(found["documents"], "loss")) == pytest.approx(logged[30]["learning/ce_loss"], rel=1e-5)
    with pytest.raises(InputError, match="has 2 DiLoCo replicas"):
        explained(tmp_path, 30)


@pytest.mark.on_request("it trains three runs")
@pytest.mark.parametrize("stage", ["anneal", "lora"])
def test_a_later_stage_is_replayed_from_its_start_and_goes_on(junk_run, tmp_path, stage):
    parent = junk_run[0] / "run/checkpoints/24"
    own = {
        "anneal": {"load_full_state_path": parent, "anneal_tokens": 11 * 128},
        "lora": {"load_parameters_path": parent, "lora_rank": 2, "learning_rate": 1e-3},
    }
    first = {
        row["step"]: row for row in train(tmp_path, **documents(junk_run[0]) | own[stage] | {"checkpoint_period": 9})
    }
    found = explained(tmp_path, 30)
    assert (found["reproduced"], found["cause"], found["skipped_steps"]) == (True, "data", JUNK_STEPS)
    onward = gone_on(found)
    rates = [first[row["step"]]["learning/current_learning_rate"] for row in onward]
    assert column(onward, "learning/current_learning_rate") == rates and onward[-1]["step"] == 35


@pytest.mark.on_request("it starts two processes")
def test_two_hosts_replay_a_run_of_one(junk_run, tmp_path):
    words = [junk_run[0] / "run", "--step", 30, f"report_file={tmp_path}/report.json"]
    with Hosts(2, words, tmp_path, program=("-m", "maxtext.explain")) as hosts:
        assert hosts.codes() == [0, 0], hosts.outputs()
        assert "the data caused" in hosts.output(0) and "the data caused" not in hosts.output(1)
    found = json.loads((tmp_path / "report.json").read_text())
    assert found["reproduced"] and set(column(found["documents"][:2], "text")) == {JUNK[0] % 1, JUNK[1] % 3}
