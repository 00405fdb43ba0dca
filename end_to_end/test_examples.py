"""No layout, scan or restart changes the results of an example plug-in, and `plan` counts each."""

import json
import shutil

import pytest

from maxtext import plan
from maxtext.configs.pyconfig import initialize
from maxtext.trainers.pre_train.train import main
from tests.parallel.test_layouts import PACKED, assert_same, loss_and_gradients
from tests.test_examples import EXAMPLES, SELECTING, settings_of
from tests.utils.test_helpers import maths, program, records, run_arguments, train

MESH = {"ici_tensor_parallelism": 2, "ici_context_parallelism": 2, "ici_fsdp_parallelism": 2}
PIPELINE = {"ici_pipeline_parallelism": 2, "ici_data_parallelism": 2, "ici_fsdp_parallelism": 2, "remat_policy": "full"}
# With these, the two stages run different mixers at the same time.
MIXED = {"value_embeddings": {"attention_pattern": "VVGG"}, "gated_convolution": {"attention_pattern": "CCGC"}}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", SELECTING)
def test_a_scan_a_mesh_and_a_pipeline_give_the_same_losses_and_gradients(name, eight_devices):
    settings = PACKED | settings_of(name) | MIXED.get(name, {}) | {"attention": "dot_product"}
    unrolled = loss_and_gradients(settings | {"scan_layers": False}, 1)
    for layout in (MESH, PIPELINE):
        assert_same(eight_devices(loss_and_gradients, settings | layout, 8), unrolled)


@pytest.mark.parametrize("name", SELECTING)
def test_it_trains_from_its_own_file_and_resumes_exactly(name, tmp_path):
    settings = {"steps": 6, "checkpoint_period": 3, "enable_tensorboard": False}
    words = [None, EXAMPLES / name / "run.yml", *run_arguments(tmp_path, "reuse_example_batch=true", **settings)[1:]]
    main(words)
    whole = records(tmp_path)
    assert whole[-1]["learning/loss"] < whole[0]["learning/loss"]
    shutil.rmtree(tmp_path / "run/checkpoints/5")
    main(words)
    assert maths(records(tmp_path)) == maths(whole)


@pytest.mark.parametrize("name", SELECTING)
def test_plan_counts_its_weights(name, tmp_path):
    plan.main([None, EXAMPLES / name / "run.yml", "compile_topology=h100-1", f"report_file={tmp_path}/plan.json"])
    built = program(initialize([None, EXAMPLES / name / "run.yml"]))
    counted = json.loads((tmp_path / "plan.json").read_text())["parameters"]
    assert counted == sum(weight.size for weight in built.weights.values())


@pytest.mark.cpu_only
def test_a_parts_losses_and_metrics_are_logged_alike_under_diloco(tmp_path, four_devices):
    settings = settings_of("activation_penalty") | {"steps": 1, "enable_checkpointing": False}
    (alone,) = train(tmp_path / "alone", **settings)
    diloco = {"enable_diloco": True, "ici_diloco_parallelism": 2, "per_device_batch_size": 1}
    (replicated,) = four_devices(train, tmp_path / "diloco", **settings, **diloco)
    assert alone["learning/loss"] == pytest.approx(alone["learning/lm_loss"] + alone["learning/activation_penalty"])
    for name in ("loss", "activation_penalty", "activation_penalty_unscaled", "active_fraction", "max_activation"):
        assert replicated[f"learning/{name}"] == pytest.approx(alone[f"learning/{name}"], rel=1e-5)
