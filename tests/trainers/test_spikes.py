"""The rule that finds spikes, on made-up losses, and the checkpoints that it keeps from being pruned."""

import json

import numpy as np
import pytest

from maxtext.checkpoint.steps import COMMIT, MANIFEST, Steps
from maxtext.trainers.pre_train.spikes import Spiked, SpikeDetector
from tests.utils.test_helpers import tiny_config

CONFIG = tiny_config(rewind_on_spikes=True)
CALM = [3.0, 3.1] * 50


def first_spike(losses, earlier=(), phase_from=10**9):
    detector = SpikeDetector(CONFIG, len(losses) - 1, earlier)
    try:
        for step, loss in enumerate(losses):
            detector.add(step, loss, int(step >= phase_from))
    except Spiked as error:
        return error.spike, detector
    return None, detector


@pytest.mark.parametrize(
    ("after", "steps"),
    [
        ([9, 9, 3, 9, 9, 3], None),
        ([3.5] * 40, None),  # The median is 3.05, so this is less than spike_min_rise above it.
        ([1] * 40, None),
        ([9, 9, 9, 3], (100, 102)),
        ([9, None, 9, 9, 3], (100, 103)),
        ([9, 9, 9], (100, 102)),  # The run ends.
        ([9] * 40, (100, 115)),
    ],
)
def test_a_spike_is_three_high_losses_in_a_row(after, steps):
    spike, _ = first_spike(CALM + after)
    assert (spike and spike[:2]) == steps


def test_a_new_phase_has_a_level_of_its_own():
    assert first_spike(CALM + [loss + 5 for loss in CALM], phase_from=100)[0] is None
    assert first_spike(CALM + [loss + 5 for loss in CALM] + [20] * 3, phase_from=100)[0][:2] == (200, 202)


def correlated(random, size):
    noise = random.normal(0, 0.15, size)
    return np.convolve(noise, 0.8 ** np.arange(20))[:size]


NOISES = {
    "normal": lambda random, size: random.normal(0, 0.5, size),
    "heavy_tails": lambda random, size: 0.2 * random.standard_t(3, size),
    "hard_batches": lambda random, size: random.normal(0, 0.03, size) + 2 * (random.random(size) < 0.1),
    "correlated": correlated,
}


@pytest.mark.parametrize("noise", NOISES)
def test_noise_on_a_falling_loss_is_no_spike(noise):
    steps = np.arange(3000)
    losses = 3 + 8 / (1 + steps / 30) + NOISES[noise](np.random.default_rng(0), len(steps))
    assert first_spike(losses.tolist())[0] is None
    losses[2000:2005] += 8
    assert first_spike(losses.tolist())[0][:2] == (2000, 2004)


def test_a_spike_that_comes_back_is_undone_from_ever_earlier_steps_within_a_bound():
    earlier = []
    for _ in range(6):
        spike, detector = first_spike([*CALM, 9, 9, 9, 3], earlier)
        earlier.append(detector.rewind_for(spike, "", [each.skipped for each in earlier[-1:]], lambda step: 4))
    assert [rewind.step for rewind in earlier] == [100, 100, 96, 84, 36, 36]
    assert [rewind.batches for rewind in earlier] == [3, 3 + 3, 6 + 7, 13 + 19, 32 + 67, 99 + 67]


def test_a_rewind_across_a_change_of_the_batch_size_skips_as_many_sequences():
    spike, detector = first_spike([*CALM, 9, 9, 9, 3])
    assert detector.rewind_for(spike, "", [], lambda step: 2 if step <= 100 else 8).batches == (2 + 8 + 8) // 2


@pytest.mark.parametrize("period", [1, 7, 50])
def test_pruning_leaves_a_checkpoint_before_each_step_that_a_rewind_can_reach(period, tmp_path):
    """The spike begins at step 100, and a rewind goes at most 64 steps before it."""
    steps, detector = Steps(tmp_path), SpikeDetector(CONFIG, 999, ())
    for step, loss in enumerate(CALM + [9] * 15):
        detector.add(step, loss, 0)
        saved, detector = json.dumps(detector.saved), SpikeDetector(CONFIG, 999, ())
        detector.restore(json.loads(saved))
        if step % period == 0:
            folder = tmp_path / steps.begin(step)
            for name in (MANIFEST, f"items/{COMMIT}"):
                (folder / name).parent.mkdir(parents=True)
                (folder / name).write_text('{"format_version": 3}')
            steps.commit(step)
            steps.prune(1, None, detector.rewind_targets(step + 1))
            steps.sweep()
    kept = sorted(int(path.name) for path in tmp_path.iterdir())
    assert kept[0] < 36 and 99 // period * period in kept and len(kept) <= 4
