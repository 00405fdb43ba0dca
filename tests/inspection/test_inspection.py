import jax
import jax.numpy as jnp
import pytest

from maxtext.inspection.collectives import Collective, collectives
from maxtext.inspection.flops import matmul_flops

HLO = """HloModule step

%condition (p: (s32[])) -> pred[] {
  %limit = s32[]{:T(128)} constant(3)
}

%all-reduce-scatter.1 (p: bf16[8,4]) -> bf16[2,4] {
  %a = bf16[8,4]{1,0} all-reduce(%p), replica_groups={{0,1,2,3},{4,5,6,7}}
}

%body (p: (s32[])) -> (s32[]) {
  %g = (bf16[2,4]{1,0}, bf16[8,4]{1,0}) all-gather-start(%x), replica_groups=mesh['a'=2,'b'=4] {'b'}, dimensions={0}
  %d = bf16[8,4]{1,0} all-gather-done(%g)
  %f = bf16[2,4]{1,0} fusion(%d), kind=kCustom, calls=%all-reduce-scatter.1
}

ENTRY %main (p: f32[5]) -> f32[5] {
  %w = (s32[]) while(%t), condition=%condition, body=%body
  %r = (f32[5]{0}, f32[]) all-reduce(%p, %q), replica_groups=[4,2]<=[2,4]T(1,0)
  %s = f32[1]{0} reduce-scatter(%p), replica_groups={}
}
"""


def test_collectives_are_counted_by_axis_through_loops_and_fusions():
    assert set(collectives(HLO, {"data": 2, "fsdp": 4}, "")) == {
        Collective("all-gather", "fsdp", 3, 192),
        Collective("reduce-scatter", "fsdp", 3, 192),
        Collective("all-reduce", "data", 1, 24),
        Collective("reduce-scatter", "data fsdp", 1, 32),
    }


ROUNDS = """HloModule step

%more (p: (s32[], s32[])) -> pred[] {
  %less = pred[] compare(%number, %rounds), direction=LT
}

%round (p: (s32[], s32[])) -> (s32[], s32[]) {
  %b = bf16[6,4]{1,0} ragged-all-to-all(%x, %zeros, %i, %j, %k, %l), replica_groups={{0,1}}
}

ENTRY %main (p: f32[5]) -> f32[5] {
  %a = bf16[6,4]{1,0} ragged-all-to-all(%x, %zeros, %i, %j, %k, %l), replica_groups={{0,1}}
  %w = (s32[], s32[]) while(%t), condition=%more, body=%round
}
"""


def test_rounds_that_the_data_decides_are_listed_apart():
    assert set(collectives(ROUNDS, {"expert": 2}, "")) == {
        Collective("ragged-all-to-all", "expert", 1, 48),
        Collective("ragged-all-to-all", "expert, in an extra round", 1, 48),
    }


@pytest.mark.parametrize("trips", [2, 7])
def test_flops_count_every_trip_of_a_loop(trips):
    def layers(x, weights):
        return jax.lax.scan(lambda x, weight: (x @ weight, None), x, weights)[0]

    lowered = jax.jit(layers).lower(jnp.ones((3, 5)), jnp.ones((trips, 5, 5)))
    assert matmul_flops(lowered.compiler_ir(), devices=1) == trips * 2 * 3 * 5 * 5
