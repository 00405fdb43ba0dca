import numpy as np
import pytest

from maxtext.tools.sweep.scaling import fit

FLOPS = np.geomspace(1e15, 1e19, 6)


@pytest.mark.parametrize(("floor", "coefficient", "exponent"), [(1.7, 1000, 0.15), (0.5, 30, 0.05), (3, 1e6, 0.35)])
def test_known_constants_are_found(floor, coefficient, exponent):
    law = fit(FLOPS, floor + coefficient * FLOPS**-exponent)
    assert (law.floor.value, law.coefficient, law.exponent.value) == pytest.approx((floor, coefficient, exponent), 1e-4)
    assert law.loss(1e21) == pytest.approx((floor + coefficient * 1e21**-exponent, 0), abs=1e-5)


def test_the_margins_hold_nineteen_times_in_twenty():
    random, covered = np.random.default_rng(0), []
    for _ in range(200):
        *losses, next_loss = 1.7 + 1000 * np.append(FLOPS, 1e20) ** -0.15 + random.normal(0, 0.01, 7)
        law = fit(FLOPS, losses)
        pairs = (law.loss(1e20), next_loss), (law.exponent, 0.15)
        covered.append([abs(found.value - true) < found.margin for found, true in pairs])
    assert np.mean(covered, 0) == pytest.approx(0.95, abs=0.04)


def test_three_sizes_have_no_floor_and_fewer_no_fit():
    assert fit([1, 4, 16], [8, 4, 2]).loss(64).value == pytest.approx(1)
    assert fit([1, 4, 4], [8, 4, 4.1]) is None
    assert fit([1, 4, 16], [2, 3, 4]) is None
    assert fit([1000, 1002, 1006, 1014], [3, 2.92, 2.86, 2.81]) is None
