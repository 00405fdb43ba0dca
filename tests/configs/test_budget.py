import json

import pytest

from maxtext import plan
from maxtext.configs import batch_phases, budget
from maxtext.configs.budget import sized
from maxtext.configs.derived import stages
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.specs import runnable
from maxtext.specs.layout import layout


def config(text):
    return initialize([None, *text.split()])


@pytest.mark.parametrize(("text", "tokens"), [("1e9", 10**9), ("20B", 2 * 10**10), ("2.5T", 25 * 10**11), ("7", 7)])
def test_steps_round_up(text, tokens):
    found = config(f"total_tokens={text} global_batch_size=1000 max_target_length=3000")
    assert (found.steps - 1) * 3_000_000 < tokens <= found.steps * 3_000_000


@pytest.mark.parametrize(("devices", "each", "count"), [(1, 12, 8), (8, 12, 1), (16, 6, 1), (3, 8, 4), (96, 1, 1)])
def test_the_job_is_the_same_on_any_number_of_chips(devices, each, count):
    text = "global_batch_size=96 max_target_length=100 total_tokens=1M warmup_tokens=20k lr_schedule_type=wsd"
    found = sized(config(f"{text} wsd_decay_tokens=96k"), devices)
    assert (found.steps, found.warmup_steps, found.wsd_decay_steps) == (105, 3, 10)
    assert (found.per_device_batch_size, found.gradient_accumulation_steps) == (each, count)


def test_a_micro_batch_grows_to_fit_rows_per_pass_and_balancing_groups():
    assert sized(config("global_batch_size=256 rows_per_pass=16"), 8).per_device_batch_size == 16
    balanced = "num_experts=8 load_balance_loss_weight=0.01 load_balance_group_seqs=64 global_batch_size=256"
    assert sized(config(balanced), 8).per_device_batch_size == 8
    assert sized(config(f"{balanced} enable_diloco=true ici_diloco_parallelism=2"), 8).per_device_batch_size == 16


def test_devices_can_share_rows():
    assert layout(config("global_batch_size=4 ici_tensor_parallelism=4"), 16, 1).global_batch == 4


def test_a_ramp_up_counts_its_smaller_batches():
    ramp = "enable_rampup_batch_size=true per_device_batch_size_start=2 per_device_batch_size=4 global_rampup_samples=6"
    assert sized(config(f"{ramp} max_target_length=10 total_tokens=140"), 1).steps == 3 + 2  # 3 x 20 + 2 x 40


PHASES = "max_target_length=10 global_batch_size=16 batch_phase_sizes=[4,8] batch_phase_tokens=[100,350]"


@pytest.mark.parametrize(
    ("devices", "split"), [(1, ""), (2, "per_device_batch_size=1"), (4, "per_device_batch_size=4")]
)
def test_batch_phases_give_the_same_steps_on_any_devices(devices, split):
    """Three steps of 40 tokens pass 100, and three of 80 then pass 350. Two of 160 take those 360 past 600."""
    schedule = "total_tokens=600 warmup_tokens=130 lr_schedule_type=wsd wsd_decay_tokens=400"
    found = sized(config(f"{PHASES} {split} {schedule}"), devices)
    assert budget.batches(found, devices) == {0: 4, 3: 8, 6: 16}
    assert (found.steps, found.warmup_steps, found.wsd_decay_steps) == (8, 4, 3)  # 3 x 40 + 80, and 80 + 2 x 160.


def test_a_phase_has_no_larger_micro_batch_than_the_full_batch():
    phases = "batch_phase_sizes=[6,12,16] batch_phase_steps=[1,2,3]"
    found = config(f"per_device_batch_size=4 gradient_accumulation_steps=4 {phases}")
    assert stages(found, 2) == [(0, 3, 1), (1, 2, 3), (2, 4, 2), (3, 4, 4)]


def test_batch_phases_count_on_from_the_tokens_of_a_checkpoint():
    """After 2 steps and 200 tokens in other batches, the first phase is over, and two steps of 80 pass 350."""
    assert budget.batches(sized(batch_phases.with_ends(config(PHASES), (2, 200)), 1), 1) == {0: 4, 2: 8, 4: 16}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batch_phase_sizes=[4,8] batch_phase_tokens=1M", "2 size.* and batch_phase_tokens has 1"),
        ("batch_phase_tokens=1M", "batch_phase_sizes has 0"),
        ("batch_phase_sizes=[8,4] batch_phase_tokens=[1M,2M]", r"batch_phase_sizes=\[8, 4\] must rise"),
        ("batch_phase_sizes=[4,8] batch_phase_steps=[5,5]", r"batch_phase_steps=\[5, 5\] must rise"),
        ("batch_phase_sizes=48 batch_phase_tokens=1M", "below the full batch of 48"),
        ("batch_phase_sizes=6 batch_phase_tokens=1M", "(?s)batch_phase_sizes has 6, which cannot run on 4.*of 48"),
        (f"{PHASES} batch_phase_steps=[1,2]", "takes the place of batch_phase_steps"),
        (f"{PHASES} enable_rampup_batch_size=true", "both set the first batches"),
        (f"{PHASES} compiled_trainstep_file=step.zip", "Remove it, or batch_phase_sizes"),
    ],
)
def test_bad_batch_phases_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        runnable.check(config(text), None, 4, 1)


def test_a_resume_counts_the_tokens_behind_it():
    assert sized(config("per_device_batch_size=2 max_target_length=10 total_tokens=200"), 1, (3, 120)).steps == 7


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("total_tokens=1B steps=5", "total_tokens.*steps=5.*Keep one"),
        ("global_batch_size=8 gradient_accumulation_steps=1", "gradient_accumulation_steps=1.*Keep one"),
        ("warmup_tokens=1M warmup_steps=5", "warmup_steps=5"),
        ("total_tokens=1.5", "total_tokens"),
        ("total_tokens=lots", "total_tokens"),
        ("per_device_batch_size=0", "per_device_batch_size=0"),
        ("global_batch_size=24 per_device_batch_size=4", r"multiple of 16.*16 or 32.*\[1, 2, 3, 6\]"),
        ("global_batch_size=6", "multiple of 4.*Use 4 or 8"),
        ("total_tokens=900T global_batch_size=4 max_target_length=2", "limit"),
        ("total_tokens=1M warmup_tokens=1M lr_schedule_type=wsd wsd_decay_tokens=1M", "Lower warmup_tokens"),
    ],
)
def test_bad_budgets(text, message):
    with pytest.raises(InputError, match=message):
        layout(sized(config(text), 4), 4, 1)


def test_an_argument_takes_the_place_of_a_files_rival(tmp_path, capsys):
    (tmp_path / "steps.yml").write_text("steps: 50\nglobal_batch_size: 2\nmax_target_length: 10\n")
    (tmp_path / "tokens.yml").write_text("base_config: steps.yml\ntotal_tokens: 100\n")
    assert config(f"{tmp_path}/tokens.yml").steps == 5
    assert "steps (in" in capsys.readouterr().err
    assert config(f"{tmp_path}/tokens.yml steps=9").steps == 9
    assert "total_tokens (in" in capsys.readouterr().err


def test_a_presets_batch_counts_and_gives_way(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/mine.yml").write_text("global_batch_size: 64\nper_device_batch_size: 2\n")
    (job := tmp_path / "job.yml").write_text("model_name: mine\n")
    assert sized(config(str(job)), 4).gradient_accumulation_steps == 8
    assert layout(config(f"{job} gradient_accumulation_steps=3"), 4, 1).global_batch == 24


def planned(tmp_path, text):
    job = "model_name=qwen3-0.6b compile_topology=h100-8 max_target_length=1024"
    plan.main([None, *job.split(), *text.split(), f"report_file={tmp_path}/plan.json"])
    return json.loads((tmp_path / "plan.json").read_text())


def test_plan_takes_budgets_averages_and_frozen_weights(tmp_path, capsys):
    usual = planned(tmp_path, "per_device_batch_size=1 gradient_accumulation_steps=4 steps=3052")
    tokens = planned(tmp_path, "per_device_batch_size=1 global_batch_size=32 total_tokens=100M")
    assert usual | {"command": 0} == tokens | {"command": 0}
    job = "per_device_batch_size=1 remat_policy=full"
    usual, averaged, frozen = (
        planned(tmp_path, f"{job} {more}")["peak_bytes_per_device"]
        for more in ("", "ema_decay=0.9", "trainable_parameters_mask=[embedding]")
    )
    weights, table = 596_049_920, 151_936 * 1024
    assert (averaged - usual, usual - frozen) == pytest.approx((4 * weights / 8, 8 * (weights - table) / 8))
    command = planned(tmp_path, "global_batch_size=32 total_tokens=100M --search")["command"]
    assert sized(config(command.partition("train ")[2]), 8).steps == 3052
