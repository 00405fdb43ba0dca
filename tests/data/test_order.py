import numpy as np
import pytest
from grain.experimental import index_shuffle

from maxtext.data.mixing.order import BlockOrder, GrainOrder


@pytest.mark.parametrize("items", [1, 2, 3, 5, 17, 2**16, 2**16 + 1, 2**16 + 2, 2**18 + 1])
def test_an_epoch_is_a_permutation(items):
    assert sorted(GrainOrder(items, 1, seed=items)) == list(range(items))


@pytest.mark.parametrize("bits", range(9, 41))
def test_around_a_power_of_two_the_order_is_grains_but_for_the_item_that_grain_loses(bits):
    random = np.random.default_rng(bits)
    for items in range(2**bits - 2, 2**bits + 4):
        seed, epoch = random.integers(2**31), random.integers(3)
        places = sorted({0, 1, items - 2, items - 1, *random.integers(items, size=20).tolist()})
        ours = [GrainOrder(items, 3, int(seed))[int(epoch) * items + place] for place in places]
        grains = [index_shuffle(place, items - 1, int(seed + epoch), 4) for place in places]
        assert len(set(ours)) == len(ours) and max(ours) < items
        assert ours == (grains if grains[0] != grains[-1] else [*grains[:-1], items - 1])


def test_blocks_that_together_have_such_a_size_lose_nothing():
    order = BlockOrder([0, 2**15, 2**16 + 1], 2, 1, 7)
    assert order[0] != order[2**16]
