"""A stored run keeps the behaviour that it began with. No step is compiled here."""

import json
import shutil

import pytest

from maxtext.checkpoint import auto_keys, manifest, migrations
from maxtext.configs.pyconfig import initialize
from maxtext.errors import Damaged
from maxtext.specs.groups import groups_of
from maxtext.specs.model import model_spec
from maxtext.trainers.pre_train.stored_settings import with_stored_settings
from tests.utils.test_helpers import GOLDENS


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    shutil.copytree(GOLDENS / "format2", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def begun(words):
    return with_stored_settings(initialize([None, *words.split()]))


def balancing(config):
    return config.load_balance_loss_weight, config.load_balance_form, config.routed_bias_update_rate


@pytest.mark.parametrize(
    ("more", "wanted"),
    [
        ("", (0, "maxtext", 0)),
        ("dataset_type=synthetic", (0, "maxtext", 0)),
        ("run_name=branch load_full_state_path=routed", (0, "maxtext", 0)),
        ("load_balance_loss_weight=0.001", (0.001, "maxtext", 0)),
        ("balancing_recipe=switch", (0.001, "switch", 0)),
        ("run_name=new load_parameters_path=routed", (0.001, "switch", 0)),
        ("run_name=new", (0.001, "switch", 0)),
    ],
)
def test_a_run_keeps_its_balancing_unless_the_job_gives_another(more, wanted):
    assert balancing(begun(f"routed.yml {more}")) == wanted


def test_a_run_keeps_its_balancing_if_its_file_has_the_preset_as_its_parent(tmp_path):
    (tmp_path / "job.yml").write_text("base_config: models/qwen3-30b-a3b.yml\nbase_output_directory: .\n")
    assert balancing(begun("job.yml run_name=new")) == (0.001, "switch", 0)
    assert balancing(begun("job.yml run_name=routed")) == (0, "maxtext", 0)


@pytest.mark.parametrize(
    ("more", "embedding_decays"),
    [
        ("", False),
        ("dataset_type=synthetic", False),
        ("run_name=branch load_full_state_path=dense", False),
        ("weight_patterns_version=2", True),
        ("adamw_mask=['^(?!token)']", True),  # A pattern that the run never had.
        ("run_name=new", True),
    ],
)
def test_a_run_keeps_its_way_of_matching(more, embedding_decays):
    config = begun(f"dense.yml {more}")
    assert ("embedding" not in groups_of(config, model_spec(config)).undecayed) == embedding_decays


def test_a_second_resume_keeps_both(tmp_path):
    first = begun("routed.yml")
    step = tmp_path / "routed/checkpoints/2"
    data = json.loads((step / manifest.MANIFEST).read_text())["data"]
    (step / manifest.MANIFEST).write_bytes(manifest.sealed(manifest.describe(first, data, 4), {}, {}))
    second = begun("routed.yml")
    assert second == first and (second.balancing_recipe, second.weight_patterns_version) == ("none", 1)


@pytest.mark.parametrize(("model", "weight"), [("deepseek3-tiny", 0), ("mixtral-8x7b", 0), ("qwen3-235b-a22b", 0.001)])
def test_maxtexts_run_keeps_the_balancing_of_maxtexts_preset(model, weight):
    config = initialize([None, f"model_name={model}"])
    assert balancing(config.updated(migrations.preserved_from_maxtext(config))) == (weight, "maxtext", 0)


@pytest.mark.parametrize(
    ("more", "told"),
    [
        ("run_name=new balancing_recipe=none", True),
        ("run_name=new load_balance_loss_weight=0 routed_bias_update_rate=0.001", True),  # It has no bias.
        ("run_name=new load_balance_loss_weight=0 routed_bias_update_rate=0.001 routed_bias=true", False),
        ("run_name=new balancing_recipe=none load_parameters_path=routed", False),
        ("run_name=new", False),
    ],
)
def test_a_run_from_scratch_says_when_nothing_balances_it(more, told, capsys):
    begun(f"routed.yml {more}")
    assert ("nothing balances" in capsys.readouterr().err) == told


@pytest.mark.parametrize("run", ["format1/run", "format2/dense"])
def test_an_old_manifest_gets_every_entry_of_a_new_one(run):
    new = json.loads(manifest.sealed(manifest.describe(initialize([None]), {}, 1), {}, {}))
    migrated = manifest.verified(GOLDENS / run / "checkpoints/2")
    assert migrated.keys() == new.keys() - {"checksum"} and migrated["format_version"] == 3


@pytest.mark.parametrize(("run_name", "wanted"), [("dense", [True, False]), ("branch", [False, True])])
def test_only_the_old_run_itself_keeps_its_data_rules(run_name, wanted, tmp_path):
    config = initialize([None, "dense.yml", f"run_name={run_name}"])
    resolved = auto_keys.resolve(config, manifest.read(tmp_path / "dense/checkpoints/2"))
    assert [resolved["train_on_eval_files"], resolved["skip_steps_without_targets"]] == wanted


def test_a_damaged_version_number_does_not_turn_the_checksums_off(tmp_path):
    file = tmp_path / "dense/checkpoints/2" / manifest.MANIFEST
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 1}))
    with pytest.raises(Damaged, match="does not match its checksum"):
        manifest.read(file.parents[1])
