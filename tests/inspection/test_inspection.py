from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from maxtext.inspection.collectives import Collective, bytes_between_nodes, collectives
from maxtext.inspection.flops import matmul_flops
from maxtext.inspection.hlo import Module
from maxtext.inspection.traffic import KernelGroup, traffic
from maxtext.specs import roofline
from maxtext.specs.hardware import topology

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
    assert set(collectives(Module(HLO), {"data": 2, "fsdp": 4}, "")) == {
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
    assert set(collectives(Module(ROUNDS), {"expert": 2}, "")) == {
        Collective("ragged-all-to-all", "expert", 1, 48),
        Collective("ragged-all-to-all", "expert, in an extra round", 1, 48),
    }


@pytest.mark.parametrize("trips", [2, 7])
def test_flops_count_every_trip_of_a_loop(trips):
    def layers(x, weights):
        return jax.lax.scan(lambda x, weight: (x @ weight, None), x, weights)[0]

    lowered = jax.jit(layers).lower(jnp.ones((3, 5)), jnp.ones((trips, 5, 5)))
    assert matmul_flops(lowered.compiler_ir(), devices=1) == trips * 2 * 3 * 5 * 5


def test_only_what_leaves_a_node_in_an_ordinary_step_counts_between_nodes():
    # With nodes of 4: the all-reduce of 24 bytes pairs them, and the scatter of 32 has four devices in each.
    assert bytes_between_nodes(Module(HLO), [0] * 4 + [1] * 4) == 2 * 24 / 2 + 32 / 2 / 4
    assert bytes_between_nodes(Module(HLO), [0] * 8) == 0
    assert bytes_between_nodes(Module(ROUNDS), [0, 1]) == 48 / 2
    permute = (
        "ENTRY %main () -> f32[5] {\n  %p = f32[5]{0} collective-permute(%x), source_target_pairs={{0,1},{1,2}}\n}"
    )
    assert [bytes_between_nodes(Module(permute), nodes) for nodes in ([0, 0, 1], [0, 0, 0])] == [20, 0]


KERNELS = """HloModule step

%save (a: f32[3,8], b: bf16[3,8], i: s32[]) -> f32[3,8] {
  %a = f32[3,8]{1,0} parameter(0)
  %b = bf16[3,8]{1,0} parameter(1)
  %i = s32[] parameter(2)
  %slice = bf16[1,8]{1,0} dynamic-slice(%b, %i), dynamic_slice_sizes={1,8}
  %wide = f32[1,8]{1,0} convert(%slice)
  ROOT %saved = f32[3,8]{1,0} dynamic-update-slice(%a, %wide, %i)
}

%multiply (x: f32[8,8]) -> f32[8,8] {
  %x = f32[8,8]{1,0} parameter(0)
  ROOT %y = f32[8,8]{1,0} dot(%x, %x)
}

%layer (p: (s32[])) -> (s32[]) {
  %f = f32[3,8]{1,0} fusion(%a, %b, %i), kind=kLoop, calls=%save, metadata={op_name="transpose(jvp())/<mlp>/mul"}
  %g = f32[8,8]{1,0} fusion(%x), kind=kCustom, calls=%multiply
  %h = f32[8,8]{1,0} all-reduce(%g), replica_groups={}
}

%round (p: (s32[])) -> (s32[]) {
  %copy.1 = f32[99]{0} copy(%x)
  %b = f32[99]{0} all-to-all(%copy.1), replica_groups={}
}

%small (p: f32[2]) -> f32[2] {
  %copy.2 = f32[2]{0} copy(%p)
}

%large (p: f32[5]) -> f32[5] {
  %copy.3 = f32[5]{0} copy(%p)
}

ENTRY %main (p: f32[5]) -> f32[5] {
  %layers = (s32[]) while(%t), condition=%c, body=%layer, backend_config={"known_trip_count":{"n":"3"}}
  %rounds = (s32[]) while(%t), condition=%c, body=%round
  %either = f32[5]{0} conditional(%i, %p, %p), branch_computations={%small, %large}
  %library = f32[5]{0} custom-call(%p), custom_call_target="mosaic_gpu_v2"
}
"""


def test_traffic_counts_slices_and_loops_and_leaves_out_matmuls_and_extra_rounds():
    found = traffic(Module(KERNELS))
    assert found.launches == 3 * 2 + 1 + 1
    saving = KernelGroup("mlp, backward: mul", "f32[3,8]")
    assert found.bytes_by_source == {saving: 3 * (16 + 4 + 32), KernelGroup("copy", "f32[5]"): 40}


@pytest.mark.parametrize(("sent", "ceiling"), [(0, 0.803 / 1.5), (150e9, 0.803 / 3)])
def test_the_ceiling_adds_memory_to_matmuls_unless_the_network_takes_longer(sent, ceiling):
    chip = replace(topology("h100-8").chip, scale_out_gb_per_s=50)
    seconds = roofline.least_seconds(chip, 0.803 * 989.5e12, 3350e9 / 2, sent)
    assert roofline.mfu_ceiling(chip, seconds) == pytest.approx(ceiling)
