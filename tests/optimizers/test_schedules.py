import re
from pathlib import Path

import jax
import numpy as np
import pytest

from maxtext.checkpoint import weights_source
from maxtext.checkpoint.record import starting_point
from maxtext.errors import InputError
from maxtext.optimizers.schedules import learning_rate_schedule
from maxtext.trainers.pre_train.schedule import resolve
from tests.utils.test_helpers import column, tiny_config, train

COS_45 = (1 + 0.5**0.5) / 2
CASES = {
    "maxtext warm-up": ("steps=10 warmup_steps_fraction=0.3", [0, 1 / 3, 2 / 3, 1]),
    "maxtext cosine": ("steps=7 warmup_steps_fraction=0.4", [0, 0.5, 1, COS_45, 0.5, 1 - COS_45, 0, 0]),
    "maxtext floor, then zero": ("steps=3 warmup_steps=0 learning_rate_final_fraction=0.2", [1, 0.6, 0.2, 0]),
    "maxtext wsd": ("steps=7 warmup_steps=1 lr_schedule_type=wsd wsd_decay_steps=3", [0, 1, 1, 1, 1, 0.5, 0]),
    "maxtext wsd cosine": (
        "steps=6 warmup_steps=0 lr_schedule_type=wsd wsd_decay_steps=5 wsd_decay_style=cosine",
        [1, 1, COS_45, 0.5, 1 - COS_45, 0],
    ),
    "olmo cosine": (
        "conventions=olmo_core steps=6 warmup_steps_fraction=0.3",
        [0.5, 1, COS_45, 0.5, 1 - COS_45, 0, 0],
    ),
    "olmo floor stays": (
        "conventions=olmo_core steps=2 warmup_steps=0 lr_schedule_type=linear learning_rate_final_fraction=0.2",
        [0.6, 0.2, 0.2],
    ),
    "olmo wsd": (
        "conventions=olmo_core steps=7 warmup_steps=2 lr_schedule_type=wsd wsd_decay_steps=4",
        [0.5, 1, 1, 0.75, 0.5, 0.25, 0],
    ),
    "olmo constant": ("conventions=olmo_core steps=4 warmup_steps=2 lr_schedule_type=constant", [0.5, 1, 1, 1, 1]),
    "hugging face": (
        "conventions=huggingface steps=6 warmup_steps_fraction=0.2 lr_schedule_type=linear",
        [0, 0.5, 1, 0.75, 0.5, 0.25, 0],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_schedules_match_hand_calculations(case):
    words, rates = CASES[case]
    settings = {"learning_rate": 1, "learning_rate_final_fraction": 0} | dict(word.split("=") for word in words.split())
    schedule = learning_rate_schedule(tiny_config(**settings))
    np.testing.assert_allclose(schedule(np.arange(len(rates))), rates, atol=1e-6)


@pytest.fixture
def documented(tmp_path):
    """Returns the settings that select the example of docs/optimizers.md."""
    page = (Path(__file__).parents[2] / "docs/optimizers.md").read_text()
    (file := tmp_path / "inverse_sqrt.py").write_text(re.search(r"a schedule\n.*?```python\n(.*?)```", page, re.S)[1])
    return {"plugins": str(file), "lr_schedule_type": "inverse_sqrt", "peak_step": 2, "learning_rate": 0.01}


def test_a_plugin_schedule_trains_resumes_and_anneals(documented, tmp_path):
    settings = documented | {"enable_checkpointing": True}
    train(tmp_path, **settings, steps=2)
    rates = column(train(tmp_path, **settings, steps=4), "learning/current_learning_rate")
    np.testing.assert_allclose(rates, [0.005, 0.01, 0.01 / 1.5**0.5, 0.01 / 2**0.5], rtol=1e-6)

    anneal = {"run_name": "anneal", "load_full_state_path": tmp_path / "run", "anneal_tokens": 10**6}
    config = tiny_config(**settings | anneal, base_output_directory=tmp_path)
    assert resolve(config, 1, starting_point(config)).learning_rate == pytest.approx(0.01 / 2**0.5)
    with pytest.raises(InputError, match="needs the schedule inverse_sqrt"):
        train(tmp_path, enable_checkpointing=True, steps=6)
    assert weights_source.configured([None, f"load_parameters_path={tmp_path / 'run'}"], False)[0].plugins == ()


def test_a_plugin_schedule_is_refused_by_name_or_noted_as_unused(documented, capsys):
    with pytest.raises(InputError, match="inverse_sqrt cannot be used with opt_type=schedule_free_adamw"):
        tiny_config(**documented, opt_type="schedule_free_adamw")
    with pytest.raises(InputError, match=r"lr_schedule_type=cosin is not supported\. Did you mean cosine\?"):
        tiny_config(lr_schedule_type="cosin")
    tiny_config(**documented | {"lr_schedule_type": "linear"})
    assert "peak_step (needs lr_schedule_type=inverse_sqrt)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("0.5", "must return a function"),
        ("lambda step: None", "one number for a step"),
        ("lambda step: 1 if step < 3 else 0", r"faulty\.py, line 4: TracerBool"),
    ],
)
def test_a_faulty_plugin_schedule_is_named(result, message, tmp_path):
    source = f"from maxtext import plugins\n@plugins.schedule('faulty')\ndef faulty(config):\n    return {result}\n"
    (tmp_path / "faulty.py").write_text(source)
    config = tiny_config(plugins=str(tmp_path / "faulty.py"), lr_schedule_type="faulty")
    with pytest.raises(InputError, match=message):
        jax.eval_shape(learning_rate_schedule(config), 0)
