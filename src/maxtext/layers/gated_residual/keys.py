"""The keys of the gated residual, and what they mean."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from maxtext.configs.fields import Count, Needs
from maxtext.layers.sizes import Sizes


class GatedResidualKeys(Sizes):
    hc_count: Annotated[Count, Field(le=64)]
    hc_lowrank: Count

    def needs(self) -> Needs:
        yield "hc_count above 1", self.hc_count > 1, "hc_lowrank"


@dataclass(frozen=True)
class GatedResidualSpec:
    streams: int
    rank: int  # Of the gate through which a sublayer reads the streams.


def gated_residual_of(config: GatedResidualKeys) -> GatedResidualSpec | None:
    return GatedResidualSpec(config.hc_count, config.hc_lowrank) if config.hc_count > 1 else None
