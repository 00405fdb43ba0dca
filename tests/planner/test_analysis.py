import random
from dataclasses import replace

import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.planner import Chip, Cluster, Parallelism, Training, analyze_cluster, cluster_64gpu, single_node_8gpu
from maxtext.specs import counts
from maxtext.specs.hardware import chips
from maxtext.specs.model import Counted, LatentSpec, model_spec

USUAL = Training(1, 2048, 8)


def test_7b_fits_one_node_and_70b_does_not():
    small, large = (
        analyze_cluster(name, USUAL, single_node_8gpu("a100-80gb"), Parallelism(tp=8))
        for name in ("llama2-7b", "llama2-70b")
    )
    assert small.feasible and small.derived_parallelism.dp == 1 and small.memory_breakdown.total_gb < 80
    assert not large.feasible and "exceeding 80 GB of HBM" in large.infeasibility_reason
    assert large.throughput.mfu > 0


def test_70b_on_64_h100s():
    found = analyze_cluster("llama2-70b", Training(1, 4096, 16), cluster_64gpu("h100"), Parallelism(4, 4, zero_stage=1))
    assert found.feasible and found.derived_parallelism.dp == 4
    assert 0.3 < found.throughput.mfu <= 0.62
    assert found.throughput.pipeline_bubble == pytest.approx(3 / 19)
    assert sum(found.throughput.seconds.values()) == pytest.approx(found.throughput.step_time_s)
    # Six all-reduces of 2sbh bytes a layer and micro-batch, each sending 2 (t - 1) / t of them.
    assert found.communication.tp.total_volume_per_step_gb == pytest.approx(6 * 2 * 4096 * 8192 * 20 * 16 * 1.5 / 1e9)


def test_context_parallelism_lowers_activations_and_has_traffic():
    without, split = (
        analyze_cluster("llama2-70b", Training(1, 4096, 8), cluster_64gpu("h100"), Parallelism(2, 2, cp, zero_stage=1))
        for cp in (1, 4)
    )
    assert split.memory_breakdown.activations_gb == pytest.approx(without.memory_breakdown.activations_gb / 4)
    assert split.communication.cp.total_volume_per_step_gb > 0 == without.communication.cp.total_volume_per_step_gb


def test_hybrid_sharding():
    plain, sharded = (
        analyze_cluster("olmo3-32b", Training(1, 8192, 1), Cluster("h100", 8, 128, nodes_per_rack=16), layout)
        for layout in (Parallelism(), Parallelism(zero_stage=3, fsdp_shard_group_size=256))
    )
    assert sharded.derived_parallelism.replica_groups == 4
    assert sharded.memory_breakdown.total_gb < plain.memory_breakdown.total_gb
    assert sharded.communication.fsdp.total_volume_per_step_gb == pytest.approx(3 * 2 * 32.2335 * 255 / 256, rel=1e-4)
    last = sharded.gpu_map[-1]
    assert (last.node, last.rack, last.fsdp_rank, last.replica_group, last.dp_rank) == (127, 7, 255, 3, 1023)


def test_trinity_large():
    cluster = Cluster("b300", 8, 256, inter_node_gb_per_s=50, nodes_per_rack=9)
    layout = Parallelism(ep=8, zero_stage=3, fsdp_shard_group_size=128)
    found = analyze_cluster("trinity-large", Training(1, 8192, 8, optimizer="muon"), cluster, layout)
    assert found.feasible
    assert (found.total_params, found.active_params_per_token) == (398_635_286_016, 13e9)
    assert found.communication.ep.total_volume_per_step_gb > 0 and not found.communication.ep.uses_inter_node
    assert {place.ep_lane for place in found.gpu_map} == set(range(8)) and len(found.gpu_map) == 2048


def test_405b_on_16384_h100s():
    cluster = Cluster("h100", 8, 2048, inter_node_gb_per_s=50, nodes_per_rack=16)
    found = analyze_cluster("llama3.1-405b", Training(1, 8192, 16), cluster, Parallelism(8, 16, zero_stage=1))
    assert found.feasible and found.derived_parallelism.dp == 128
    tp, pp, _, _, fsdp, dp, _ = found.communication
    assert min(each.total_volume_per_step_gb for each in (tp, pp, dp)) > 0 == fsdp.total_volume_per_step_gb
    assert pp.uses_inter_node and not tp.uses_inter_node


@pytest.mark.parametrize(("stage", "per_weight"), [(0, 18), (1, 6 + 12 / 8), (2, 2 + 16 / 8), (3, 18 / 8)])
def test_zeros_bytes_a_weight(stage, per_weight):
    found = analyze_cluster(
        "llama2-7b", USUAL, single_node_8gpu("h100"), Parallelism(zero_stage=stage)
    ).memory_breakdown
    assert found.weights_gb + found.gradients_gb + found.optimizer_gb == pytest.approx(6.738415616 * per_weight)


def test_shapes_that_are_only_counted():
    deepseek = (
        "base_emb_dim=7168 base_num_decoder_layers=61 base_num_query_heads=128 base_num_kv_heads=128 head_dim=192 "
    )
    deepseek += "base_mlp_dim=18432 vocab_size=129280 num_experts=256 num_experts_per_tok=8 shared_experts=1 "
    deepseek += "base_moe_mlp_dim=2048 first_num_dense_layers=3 routed_bias=true"
    spec = replace(model_spec(initialize([None, *deepseek.split()])), counted=Counted(LatentSpec(1536, 512, 64, 128)))
    assert counts.parameters(spec) == 671_026_419_200  # The size of the published checkpoint.


@pytest.mark.parametrize("seed", range(3))
def test_sharding_never_needs_more_weight_memory_and_bandwidth_is_never_slower(seed):
    draws = random.Random(seed)
    own = Chip("own", "gpu", memory_gib=48, bf16_tflops=100, hbm_gb_per_s=900, link_gb_per_s=30, scale_out_gb_per_s=5)
    for _ in range(60):
        model = draws.choice(["llama2-7b", "qwen3-30b-a3b", "olmo35-tiny"])
        cluster = Cluster(draws.choice([*chips(), own]), 8, 16, draws.uniform(10, 900), draws.uniform(1, 100))
        training = Training(
            *(draws.choice(sizes) for sizes in ((1, 4), (512, 8192), (1, 16), ("bf16", "fp8"), (False, True))),
            optimizer=draws.choice(["adamw", "muon", "schedule_free"]),
            framework=draws.choice(["pytorch", "jax"]),
        )
        tp, pp, cp, ep = (draws.choice([1, 2]) for _ in range(4))
        layout = Parallelism(tp, pp, cp, 1 if model == "llama2-7b" else ep, draws.randrange(3))
        found = analyze_cluster(model, training, cluster, layout)
        assert 0 < found.throughput.mfu < 1
        for more in ({"zero_stage": layout.zero_stage + 1}, {"tp": 2 * tp}, {"pp": 2 * pp}):
            sharded = analyze_cluster(model, training, cluster, replace(layout, **more))
            assert sharded.memory_breakdown.weights_gb <= found.memory_breakdown.weights_gb
        for name in ("intra_node_gb_per_s", "inter_node_gb_per_s"):
            faster = analyze_cluster(model, training, replace(cluster, **{name: 2 * getattr(cluster, name)}), layout)
            assert faster.throughput.step_time_s <= found.throughput.step_time_s * (1 + 1e-12)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"parallelism": Parallelism(tp=3)}, "does not divide the 64 devices"),
        ({"parallelism": Parallelism(tp=64)}, "does not divide the 32 heads"),
        ({"parallelism": Parallelism(pp=4096)}, "more than the 32 layers"),
        ({"parallelism": Parallelism(ep=16)}, "does not divide the 8 experts"),
        ({"parallelism": Parallelism(zero_stage=3, fsdp_shard_group_size=5)}, "fsdp_shard_group_size is 5"),
        ({"parallelism": Parallelism(tp=0)}, "tp=0"),
        ({"parallelism": Parallelism(zero_stage=4)}, "zero_stage=4"),
        ({"training": Training(-1, 2048, 1.5)}, "grad_accum_steps=1.5"),
        ({"training": Training(1, 2048, 1, "fp7")}, "precision='fp7'"),
        ({"cluster": Cluster("h100", 8, 0)}, "num_nodes=0"),
        ({"cluster": Cluster("h100", 8, 1, 0)}, "intra_node_gb_per_s=0"),
        ({"cluster": Cluster("h10", 8, 1)}, "Did you mean h100"),
        ({"model": "llama2-7B"}, "Did you mean llama2-7b"),
    ],
)
def test_what_cannot_run_gets_a_reason(changes, reason):
    usual = {"model": "mixtral-8x7b", "training": USUAL, "cluster": cluster_64gpu("h100"), "parallelism": Parallelism()}
    found = analyze_cluster(**usual | changes)
    assert not found.feasible and reason in found.infeasibility_reason
