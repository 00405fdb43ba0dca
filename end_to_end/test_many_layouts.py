"""The drawn layouts that the quick tests leave out."""

import pytest

from tests.conftest import eight_devices  # noqa: F401
from tests.parallel import test_layouts
from tests.parallel.test_layouts import on_one_device  # noqa: F401


@pytest.mark.parametrize("seed", [0, 4, 5, *range(7, 20)])
def test_drawn_layouts(seed, on_one_device, eight_devices):  # noqa: F811
    test_layouts.test_drawn_layouts(seed, on_one_device, eight_devices)
