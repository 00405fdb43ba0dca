"""remat_policy=auto on an accelerator. The CPU plays one, with a compiler whose verdicts each test gives."""

import json
from types import SimpleNamespace

import jax
import pytest

from maxtext.runtime import peers
from maxtext.specs.hardware import Chip
from maxtext.trainers.pre_train import program, remat_fallback, train_compile
from maxtext.trainers.pre_train.program import Program
from tests.utils.test_helpers import TINY, arguments, column, tiny_config, train

LADDER = ["minimal_with_context", "save_dot_with_context_except_mlp", "custom context=device", "full"]
REFUSAL = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Used 2.00G of 1.00G hbm.")
ONE_LAYER = {"base_num_decoder_layers": 1, "enable_checkpointing": False, "steps": 2}


@pytest.fixture(autouse=True)
def chip(monkeypatch):
    monkeypatch.setattr(program, "chip_of", lambda kind: Chip("toy", "tpu", memory_gib=1, bf16_tflops=1))


def compiler(monkeypatch, verdicts):
    """`verdicts` has a refusal or a peak for some policies. Returns the list of those that get compiled."""
    tried, original = [], Program.compile

    def compiled(self, lowered):
        tried.append(self.policy)
        if (verdict := verdicts.get(self.policy)) is None:
            return original(self, lowered)
        if verdict is REFUSAL:
            raise verdict
        sizes = {f"{name}_size_in_bytes": 0 for name in ("argument", "output", "alias")}
        return SimpleNamespace(memory_analysis=lambda: SimpleNamespace(temp_size_in_bytes=verdict, **sizes))

    monkeypatch.setattr(Program, "compile", compiled)
    return tried


def untraced(monkeypatch, **settings):
    monkeypatch.setattr(
        Program, "trace_train_step", lambda self, with_hyperparameters: SimpleNamespace(lower=lambda: None)
    )
    return Program(tiny_config(**settings), jax.devices())


def test_each_fallback_saves_less_and_leaves_the_config_alone():
    found, policies, products = Program(tiny_config(**ONE_LAYER), jax.devices()), [], []
    while found:
        assert found.config.remat_policy == "auto"
        policies.append(found.policy)
        products.append(str(found.trace_train_step().jaxpr).count("dot_general"))
        found = found.with_remat_fallback()
    assert policies == LADDER
    assert products == sorted(set(products))


def test_a_device_that_offers_less_gets_less():
    assert Program(tiny_config(), jax.devices(), capacity=1000).policy == "full"


def test_a_named_policy_never_steps_down(monkeypatch):
    tried = compiler(monkeypatch, {"minimal": REFUSAL})
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        remat_fallback.compile_train_step(untraced(monkeypatch, remat_policy="minimal"))
    assert tried == ["minimal"]


def test_a_host_steps_down_when_another_must(monkeypatch, capsys):
    compiler(monkeypatch, dict.fromkeys(LADDER, 2**30))
    heard = iter([[], ["too large there"], [], []])  # Errors, and then reasons, after each compilation.
    monkeypatch.setattr(peers, "gather", lambda own, *channel: next(heard) if own is None else [own])
    assert remat_fallback.compile_train_step(untraced(monkeypatch))[0].policy == LADDER[1]
    assert "too large there" in capsys.readouterr().err


@pytest.mark.slow
def test_each_batch_size_of_a_ramp_up_steps_down(tmp_path, monkeypatch, capsys):
    ramp = {"per_device_batch_size_start": 2, "per_device_batch_size_increment": 2, "global_rampup_samples": 2}
    settings = ONE_LAYER | ramp | {"enable_rampup_batch_size": True}
    tried = compiler(monkeypatch, {LADDER[0]: REFUSAL})
    assert column(train(tmp_path, **settings), "learning/total_weights") == [2 * 32, 4 * 32]
    assert tried == 2 * LADDER[:2]
    assert capsys.readouterr().err.count(f"steps down from {LADDER[0]} to {LADDER[1]}") == 2


def test_train_compile_steps_down_and_train_loads_its_file(tmp_path, monkeypatch, capsys):
    tried = compiler(monkeypatch, {LADDER[0]: REFUSAL, LADDER[1]: 2**30 + 1})
    settings = ONE_LAYER | {"hardware": "cpu", "compiled_trainstep_file": tmp_path / "step.zip"}
    train_compile.main([None, *arguments(**TINY | settings, report_file=tmp_path / "report.json")])
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["fits"] and "remat_policy=custom" in report["kernels"]
    assert "ran out" in report["notes"][0] and "needs 1.00 GiB of 1.00 GiB" in report["notes"][1]
    assert len(train(tmp_path, **settings)) == 2
    assert tried == LADDER[:3]
    assert f"has remat_policy={LADDER[2]}" in capsys.readouterr().err


def test_an_unknown_accelerator_gets_full_and_a_note(monkeypatch):
    tune = program.tune
    monkeypatch.setattr(program, "chip_of", lambda kind: None)
    monkeypatch.setattr(program, "tune", lambda config, model, platform, *more: tune(config, model, "gpu", *more))
    found = Program(tiny_config(), jax.devices())
    assert found.policy == "full" and not found.with_remat_fallback()
    assert "remat_policy=auto means full" in str(found)
