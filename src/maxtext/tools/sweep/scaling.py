"""Fits loss against compute, as floor + excess x (compute / reference) ^ -exponent, by least squares."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, stats

CONFIDENCE = 0.95
LEAST_SPREAD, STEEPEST = 2, 5  # Of the compute, and for the exponent.
FEWEST = 3  # Points. With three, the floor is held at 0, so that one is left to judge the fit by.


class Estimate(NamedTuple):
    """A fitted value with its confidence interval."""

    value: float
    margin: float  # Half of its interval.


class Law(NamedTuple):
    """A fitted scaling law, with the covariance of its constants."""

    constants: Any  # The excess, the exponent and the floor.
    covariance: Any
    noise: float  # The variance of one run about the curve.
    reference: float
    degrees_of_freedom: int

    @property
    def exponent(self) -> Estimate:
        return self._estimate(self.constants[1], self.covariance[1, 1])

    @property
    def floor(self) -> Estimate:
        return self._estimate(self.constants[2], self.covariance[2, 2])

    @property
    def coefficient(self) -> float:
        """The factor on FLOPs ^ -exponent."""
        return float(self.constants[0] * self.reference ** self.constants[1])

    def loss(self, flops: float) -> Estimate:
        """Predicts the loss of a new run. The margin includes a single run's noise."""
        x = np.array([flops / self.reference])
        (slopes,) = _jacobian(self.constants, x)
        return self._estimate(_curve(self.constants, x)[0], slopes @ self.covariance @ slopes + self.noise)

    def _estimate(self, value: float, variance: float) -> Estimate:
        return Estimate(
            float(value), float(stats.t.ppf((1 + CONFIDENCE) / 2, self.degrees_of_freedom) * max(variance, 0) ** 0.5)
        )


def fit(flops: Sequence[float], losses: Sequence[float]) -> Law | None:
    """Fits the law. Returns None for too few sizes or too narrow a range of compute, or if the loss does not fall."""
    sizes, y = len(set(flops)), np.array(losses)
    if sizes < FEWEST or min(losses) <= 0 or max(flops) < LEAST_SPREAD * min(flops):
        return None
    reference = float(np.exp(np.mean(np.log(flops))))
    x, free = np.array(flops) / reference, 3 if sizes > FEWEST else 2
    slope, height = np.polyfit(np.log(x), np.log(y), 1)
    if not -STEEPEST < slope < 0:
        return None

    def with_floor(constants: Any) -> Any:
        return np.append(constants, 0.0)[:3]

    found = optimize.least_squares(
        lambda constants: _curve(with_floor(constants), x) - y,
        [np.exp(height), -slope, y.min() / 100][:free],
        lambda constants: _jacobian(with_floor(constants), x)[:, :free],
        bounds=(0, [np.inf, STEEPEST, np.inf][:free]),
        x_scale="jac",
        max_nfev=10_000,
        **dict.fromkeys(("ftol", "xtol", "gtol"), 1e-14),
    )
    noise, covariance = 2 * found.cost / (len(y) - free), np.zeros((3, 3))
    inverse = np.linalg.pinv(found.jac)
    covariance[:free, :free] = noise * inverse @ inverse.T
    return Law(with_floor(found.x), covariance, noise, reference, len(y) - free)


def _curve(constants: Any, x: Any) -> Any:
    excess, exponent, floor = constants
    return floor + excess * x**-exponent


def _jacobian(constants: Any, x: Any) -> Any:
    """Returns the curve's derivatives with respect to each constant."""
    excess, exponent, _ = constants
    return np.stack([x**-exponent, -excess * np.log(x) * x**-exponent, np.ones_like(x)], -1)
