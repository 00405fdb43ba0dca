"""The planner's error in tokens/s on published runs.

    python benchmarks/planner_accuracy.py RUNS.json MODELS.json [--predict | --fit]

Without an option it prints the errors: as shipped, with each source group left out of the fit, and of one MFU a chip.
"""

import argparse
import json
import math
import re
import statistics
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from maxtext.configs.pyconfig import initialize
from maxtext.planner import Cluster, Parallelism, Training, analyze_cluster
from maxtext.planner.constants import Constants
from maxtext.specs.counts import flops_per_token
from maxtext.specs.model import Counted, LatentSpec, ModelSpec, model_spec
from maxtext.specs.remat import POLICIES, RematPolicy

Run = dict[str, Any]
# Round guesses, from which a fit starts and towards which it is drawn. So a fit owes nothing to the shipped values.
GUESSES = Constants(0.85, 0.85, 0.85, 0.7, 0.5, 0.6, 0.3, 0.7, 6, 12, 3, 3e-4, 0.6, 0.6, 3)
SHARES = ("matmul", "attention", "exposed")  # Constants that end so are at most 1.
PROJECTIONS = POLICIES["minimal"].device
WORDS = {  # In sources' descriptions of what a run kept.
    r"layer input": ("decoder_layer_input",),
    r"\bq\b|qkv|query": ("query_proj", "key_proj", "value_proj"),
    r"(, |and )out\b": ("out_proj",),
    r"context|attention output": ("context",),
    r"mlp output": ("mlpwo",),
}


def spec_of(model: dict[str, Any]) -> ModelSpec:
    latent, every, moe = model["mla"], model["global_every"], model["experts"] > 1
    keys = {
        "base_emb_dim": model["d_model"],
        "base_num_decoder_layers": model["layers"],
        "base_num_query_heads": model["heads"],
        "base_num_kv_heads": model["kv_heads"],
        "head_dim": latent["qk_nope"] + latent["qk_rope"] if latent else model["head_dim"],
        "base_mlp_dim": model["d_ff"],
        "vocab_size": model["vocab"],
        "mlp_activations": None if model["gated_mlp"] else "gelu",
        "logits_via_embedding": model["tied_embeddings"],
        "use_post_attn_norm": model["norms_per_layer"] == 4,
        "use_post_ffw_norm": model["norms_per_layer"] == 4,
        "use_qk_norm": bool(model["qk_norm"]),
        "qk_norm_scope": "projection" if model["qk_norm"] == "full" else None,
        "use_attention_gate": model["attention_gate"],
        "sliding_window_size": model["sliding_window"],
        "attention_pattern": model["sliding_window"] and ("L" * (every - 1) + "G" if every else "L"),
        "num_experts": model["experts"],
        "num_experts_per_tok": model["experts_per_token"],
        "base_moe_mlp_dim": model["d_ff_expert"],
        "shared_experts": model["shared_experts"],
        "first_num_dense_layers": moe and model["dense_layers"],
        "routed_bias": model["router_bias"],
    }
    counted = Counted(
        latent and LatentSpec(latent["q_rank"] or 0, latent["kv_rank"], latent["qk_rope"], latent["v_dim"]),
        *(model[name] for name in ("linear_bias", "norm_bias", "attention_sinks", "learned_positions")),
    )
    return replace(model_spec(initialize([None], **{k: v for k, v in keys.items() if v})), counted=counted)


def kept_of(run: Run) -> str | RematPolicy:
    detail = (run["recompute_detail"] or "").lower()
    if run["recompute"] != "selective":
        return run["recompute"] or "none"
    if (named := re.search(r"remat_policy=(\w+)", detail)) and named[1] in POLICIES:
        return named[1]
    if names := tuple(name for word in WORDS if re.search(word, detail) for name in WORDS[word]):
        return RematPolicy(host=names) if "host" in detail else RematPolicy(names)
    if "megatron" in run["framework"].lower():
        return RematPolicy((*PROJECTIONS, *(() if "attention" in detail else ("context",))))
    # PyTorch's selective policy keeps attention and every second product.
    return RematPolicy((*PROJECTIONS[::2], "context"))


def question(run: Run, spec: ModelSpec) -> tuple[ModelSpec, Training, Cluster, Parallelism]:
    """Where a source is silent: one row a micro-batch, ZeRO-1, and up to four interleaved stages."""
    tp, pp, cp, ep = (run[name] or 1 for name in ("tp", "pp", "cp", "ep"))
    dp, jax = run["dp"] or run["devices"] // (tp * pp * cp), "maxtext" in run["framework"].lower()
    rows = int(run["micro_batch"] or 1)
    training = Training(
        rows,
        run["seq_len"],
        max(round((run["global_batch"] or rows * dp) / (rows * dp)), 1),
        "fp8" if re.search("fp[48]", run["precision"]) else "int8" if "int8" in run["precision"] else "bf16",
        remat_policy=kept_of(run),
        framework="jax" if jax else "pytorch",
        flash_attention=0
        if "predates flash" in (run["notes"] or "").lower()
        else 1
        if "foundry" in run["framework"]
        else 2,
    )
    node = math.gcd(run["chips"], 4 if re.match("tpu|gb", run["hardware"]) else 8)
    cluster = Cluster(
        run["hardware"], node, run["chips"] // node, None, run["inter_node_GBps_per_chip"], slices=run["slices"] or 1
    )
    stage = 1 if run["zero_stage"] is None else run["zero_stage"]
    virtual = run["virtual_stages"] or (min(max(len(spec.layers) // pp // 2, 1), 4) if pp > 1 else 1)
    group = (run["fsdp"] or 0) if stage > 1 else 0
    return spec, training, cluster, Parallelism(tp, pp, cp, ep, stage, group, virtual_stages=virtual, expert_tp=jax)


def predicted(run: Run, constants: Constants) -> float:
    return analyze_cluster(*run["question"], constants).throughput.tokens_per_second_per_chip


def fitted(runs: list[Run]) -> Constants:
    import numpy as np
    from scipy.optimize import least_squares

    guesses = np.log(list(asdict(GUESSES).values()))

    def residuals(logs: np.ndarray) -> list[float]:
        constants = Constants(*np.exp(logs).tolist())
        gaps = [math.log(predicted(run, constants) / run["tokens_per_s_per_chip"]) for run in runs]
        return [*gaps, *(0.05 * (logs - guesses))]

    limits = [0 if name.endswith(SHARES) else np.inf for name in asdict(GUESSES)]
    found = least_squares(residuals, guesses, bounds=(-np.inf, limits), loss="soft_l1", f_scale=0.07, xtol=1e-3)
    return Constants(*(float(f"{value:.3g}") for value in np.exp(found.x)))


def by_constant_mfu(run: Run, runs: list[Run]) -> float:
    """The median of the runs on its chip, or of all runs if there is none."""

    def flops(run: Run) -> float:
        return flops_per_token(run["question"][0], run["seq_len"]).total

    def peak(run: Run) -> float:
        return run["question"][2].hardware.bf16_tflops

    same = [other["tokens_per_s_per_chip"] * flops(other) for other in runs if other["hardware"] == run["hardware"]]
    if same:
        return statistics.median(same) / flops(run)
    shares = (other["tokens_per_s_per_chip"] * flops(other) / peak(other) for other in runs)
    return statistics.median(shares) * peak(run) / flops(run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path)
    parser.add_argument("models", type=Path)
    parser.add_argument("--predict", action="store_true", help="print each run's predicted tokens/s a chip, as JSON")
    parser.add_argument("--fit", action="store_true", help="print the constants that fit these runs")
    options = parser.parse_args()
    runs, models = (json.loads(getattr(options, name).read_bytes())[name] for name in ("runs", "models"))
    specs = {name: spec_of(models[name]) for name in {run["model"] for run in runs}}
    runs = [run | {"question": question(run, specs[run["model"]])} for run in runs]
    if options.predict:
        return print(json.dumps({run["id"]: predicted(run, Constants()) for run in runs}, indent=1))
    if options.fit:
        return print(fitted(runs))

    without = {
        group: fitted([run for run in runs if run["group"] != group]) for group in {run["group"] for run in runs}
    }
    methods = {
        "As shipped": lambda run: predicted(run, Constants()),
        "Each source group left out of the fit": lambda run: predicted(run, without[run["group"]]),
        "One MFU a chip, the median of these runs": lambda run: by_constant_mfu(run, runs),
        "The same, with each source group left out": lambda run: by_constant_mfu(
            run, [other for other in runs if other["group"] != run["group"]]
        ),
    }
    dense = [run for run in runs if run["kind"] == "dense" and run["precision"] in ("bf16", "fp16")]
    kinds = dense, [run for run in runs if run not in dense], runs
    print(f"| Median error (worst) | {len(dense)} dense 16-bit runs | {len(kinds[1])} MoE or fp8 runs | All |")
    print("|---|--:|--:|--:|")
    for name, method in methods.items():
        errors = ([abs(method(run) / run["tokens_per_s_per_chip"] - 1) for run in kind] or [0] for kind in kinds)
        print(f"| {name} |", *(f"{statistics.median(each):.1%} ({max(each):.0%}) |" for each in errors))


if __name__ == "__main__":
    main()
