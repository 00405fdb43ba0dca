"""Splits a set's loss by the position from which each token is predicted, to judge a long context."""

import itertools
from collections.abc import Sequence

import numpy as np

from maxtext.configs.schema import Data
from maxtext.errors import note
from maxtext.evaluation.requests import Request


class PositionRanges:
    """The ranges of positions between eval_position_bounds in which a set has tokens to predict."""

    def __init__(self, config: Data, name: str, requests: Sequence[Request]) -> None:
        """Counts the tokens of each range, and prints those counts."""
        length = config.max_target_length
        starts = np.bincount([len(request.context) - 1 for request in requests], minlength=length + 1)
        ends = np.bincount([request.size for request in requests], minlength=length + 1)
        by_position = np.cumsum(starts - ends)
        bounds = [0, *(bound for bound in config.eval_position_bounds if bound < length), length]
        counts = {range(*pair): int(by_position[slice(*pair)].sum()) for pair in itertools.pairwise(bounds)}
        self._counts = {span: count for span, count in counts.items() if count}

        listed = ", ".join(f"{count:,} at {_label(span)}" for span, count in counts.items())
        advice = ". A range with none gets no loss: give longer documents" if 0 in counts.values() else ""
        note(f"tokens of the set {name} by position: {listed}{advice}")
        if beyond := [bound for bound in config.eval_position_bounds if bound >= length]:
            note(f"without effect here: {beyond} of eval_position_bounds (max_target_length={length} ends before)")

    def metrics(self, likelihoods: np.ndarray) -> dict[str, float]:
        """Returns the mean loss in each range, given the sum of the log-likelihoods at each position."""
        return {
            f"loss_at_{_label(span)}": -likelihoods[span.start : span.stop].sum() / count
            for span, count in self._counts.items()
        }


def _label(span: range) -> str:
    return f"{span[0]}-{span[-1]}"
