"""PEFT gives our losses when it trains the same adapters, and reads our exports of them for every family."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from end_to_end.test_export import CASES, TOKENS, settings
from maxtext import export
from maxtext.configs.pyconfig import initialize
from maxtext.errors import InputError
from maxtext.trainers.pre_train.start import load_params
from tests.checkpoint.test_export import save
from tests.models.test_transformer import logits
from tests.utils import families
from tests.utils.test_helpers import arguments, column, program, train

pytestmark = pytest.mark.needs_torch

LORA = {"lora_rank": 2, "lora_alpha": 5}
# PEFT refuses the output projection of Nemotron-H's Mamba layers, and cannot reach OLMoE-3's experts.
ROUTED = {"lora_module_path": "^(?!.*moe_block/w)"}
PATTERNS = {"nemotron_h": {"lora_module_path": "^(?!.*mamba/out/)"}, "olmoe3": ROUTED, "olmoe3 with RoPE": ROUTED}
# Each has only some of the matrices that transformers joins in one tensor.
PARTIAL = {"phi3": "[key,wi_1]", "mixtral": "moe_block/wi_1", "gpt_oss": "moe_block/wo"}
EXPORTS = {name: (name, PATTERNS.get(name, {})) for name in CASES}
EXPORTS |= {f"{name}, partial": (name, {"lora_module_path": chosen}) for name, chosen in PARTIAL.items()}
GRANITE = {"num_experts": 4, "num_experts_per_tok": 2, "base_moe_mlp_dim": 16}
EXPORTS["granitemoehybrid, routed"] = "granitemoehybrid, dense with RoPE", GRANITE
# It has latent attention, a dense layer, and routed and shared experts. The queries carry attention's scale.
TRAINED = families.FOLDER / "deepseek_v3"
TRAINING = LORA | {"opt_type": "adamw", "learning_rate": 0.01, "adam_weight_decay": 0.1, "adamw_mask": "[]"}
TRAINING |= {"adam_b2": 0.95, "fold_query_scale": True, "override_model_config": True, "load_balance_loss_weight": 0}


def export_all(run, folder):
    for form in ("none", "merge", "peft"):
        export.main([None, run, folder / form, "--adapters", form, "--tokenizer=none"])


def random_run(folder, name, **more):
    """Saves a checkpoint in which no weight or adapter keeps its first value, and returns its program and weights."""
    built, random = program(initialize([None, *settings(name, **LORA | more)])), np.random.default_rng(0)
    params = {
        name: random.normal(name.endswith(("scale", "gain", "factor")), 0.15, shape.shape).astype("f4")
        for name, shape in built.weights.items()
    }
    for table in (name for name in params if name.endswith("expert_ids")):
        params[table] = random.integers(built.spec.moe.experts, size=params[table].shape).astype("f4")
    save(folder, built.config, params)
    return built, params


def trained(folder):
    """Trains, exports the first adapters and the last, and returns the losses with PyTorch's job."""
    built = program(initialize([None, *families.settings(TRAINED), *arguments(**TRAINING)]))
    first = save(folder / "start", built.config, load_params(built, str(TRAINED / "hf")))
    export.main([None, first, folder / "first", "--adapters=peft", "--tokenizer=none"])
    rows = train(folder, *families.settings(TRAINED), **TRAINING)
    export_all(folder / "run", folder)
    batches = np.fromfile(TRAINED / "tokens.npy", "<u2")[: 4 * 2 * 80].reshape(4, 2, 80)
    job = {"folder": folder, "tokens": batches.tolist(), "training": {"rate": 0.01, "decay": 0.1}}
    return column(rows, "learning/loss"), job


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Runs PEFT once for all selected tests. Returns a function that gives our result and PEFT's for a case."""
    root, ours, jobs = tmp_path_factory.mktemp("peft"), {}, []
    selected = (item for item in request.session.items if item.module is request.module)
    for case in {item.callspec.params["case"] for item in selected if "results" in item.fixturenames}:
        if case == "training":
            ours[case], job = trained(root / case)
        else:
            ours[case] = random_run(root / case / "run", EXPORTS[case][0], **EXPORTS[case][1])
            export_all(root / case / "run", root / case)
            job = {"folder": root / case, "tokens": TOKENS.tolist()}
        jobs.append(job)
    (root / "job.json").write_text(json.dumps(jobs, default=str))
    command = [os.environ["TORCH_PYTHON"], Path(__file__).with_name("torch_peft.py"), root / "job.json"]
    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, env=os.environ | {"HF_HUB_OFFLINE": "1"})

    def of(case):
        assert not (root / case / "error").exists(), (root / case / "error").read_text()
        return ours[case], np.load(root / case / "torch.npz")

    return of


@pytest.mark.parametrize("case", ["training"])
def test_peft_trains_to_the_same_losses_and_model(case, results):
    losses, theirs = results(case)
    print(f"largest gap of a loss: {np.abs(losses - theirs['losses']).max():.1e}")
    assert losses[0] == pytest.approx(families.expected(TRAINED)["steps"][0]["learning/loss"], 1e-5)
    np.testing.assert_allclose(losses, theirs["losses"], rtol=1e-5)
    assert np.abs(theirs["trained"] - theirs["none"]).max() > 0.1
    for form in ("merge", "peft"):
        np.testing.assert_allclose(theirs[form], theirs["trained"], rtol=0, atol=2e-3)


@pytest.mark.on_request("it exports each family three times", except_for=["phi3", "gpt_oss", "mixtral, partial"])
@pytest.mark.parametrize("case", EXPORTS)
def test_peft_merges_the_adapters_into_our_merged_export(case, results):
    _, theirs = results(case)
    assert theirs["gap"] < 1e-5
    assert np.abs(theirs["merge"] - theirs["none"]).max() > 1e-3
    np.testing.assert_allclose(theirs["peft"], theirs["merge"], rtol=0, atol=1e-4)


@pytest.mark.on_request("it compiles each family")
@pytest.mark.parametrize("case", EXPORTS)
def test_peft_gives_our_logits(case, results):
    model, theirs = results(case)
    np.testing.assert_allclose(logits(*model, TOKENS), theirs["peft"], rtol=0, atol=1e-4)


def test_an_adapter_that_peft_cannot_take_is_refused(tmp_path):
    random_run(tmp_path / "run", "nemotron_h")
    with pytest.raises(InputError, match=r"PEFT takes no adapter for .*mamba/out/kernel.*--adapters merge"):
        export.main([None, tmp_path / "run", tmp_path / "out", "--adapters=peft"])
    assert not (tmp_path / "out").exists()
