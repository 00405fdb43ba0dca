import numpy as np
import pytest

from maxtext.optimizers.schedules import learning_rate_schedule
from tests.utils.test_helpers import tiny_config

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
