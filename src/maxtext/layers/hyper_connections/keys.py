"""The keys of manifold-constrained hyper-connections, under MaxText's names."""

from dataclasses import dataclass

from maxtext.configs.fields import Count, Needs, NonNegative
from maxtext.layers.sizes import Sizes


class MhcKeys(Sizes):
    mhc_expansion_rate: Count
    sinkhorn_iterations: Count
    mhc_epsilon: NonNegative

    def needs(self) -> Needs:
        yield "mhc_expansion_rate above 1", self.mhc_expansion_rate > 1, "sinkhorn_iterations mhc_epsilon"


@dataclass(frozen=True)
class MhcSpec:
    streams: int
    sinkhorn_iterations: int
    epsilon: float  # Added to the weights that read and mix the streams, and to the divisors of Sinkhorn-Knopp.


def mhc_of(config: MhcKeys) -> MhcSpec | None:
    if config.mhc_expansion_rate == 1:
        return None
    return MhcSpec(config.mhc_expansion_rate, config.sinkhorn_iterations, config.mhc_epsilon)
