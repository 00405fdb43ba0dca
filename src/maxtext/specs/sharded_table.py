"""Which mesh axes split a table that is too large to gather, such as that of the n-grams."""

import math
from collections.abc import Mapping, Sequence

from maxtext.errors import InputError

AXES = ("table_row", "table_column")  # The logical names of such a table's dimensions.
MOST_ROWS = 2_000_000_000  # On one device, whose indices have 32 bits.
SMALL = 2**20  # A part with at most this many numbers is copied along an axis that cannot split it.


def table_axes(shape: Sequence[int], mesh: Mapping[str, int]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the mesh axes that split the rows, and those that split the columns as they do not divide the rows.

    `mesh` has the sizes of the axes of one replica of DiLoCo.
    """
    left = list(shape)
    split: list[list[str]] = [[], []]
    # The stage axis is last, so that the parts of all stages together make one part of the table within a stage.
    for axis in sorted((axis for axis in mesh if mesh[axis] > 1), key=lambda axis: axis == "stage"):
        dimension = next((number for number, size in enumerate(left) if size % mesh[axis] == 0), None)
        if dimension is not None:
            left[dimension] //= mesh[axis]
            split[dimension].append(axis)
        elif math.prod(left) > SMALL and axis != "core":  # A CPU's cores compute with whole weights anyway.
            raise InputError(
                f"The n-gram table of shape {tuple(shape)} cannot be split {mesh[axis]} more ways along the {axis} "
                f"axis. Set make_ngram_vocab_size_divisible_by={math.prod(mesh.values())}, or give some of those "
                "devices to another axis."
            )
    if left[0] > MOST_ROWS:
        raise InputError(
            f"A device would hold {left[0]:,} rows of the n-gram table, and can index {MOST_ROWS:,}. "
            "Use more devices, or lower ngram_vocab_size_base."
        )
    return tuple(split[0]), tuple(split[1])
