"""A mixture of experts and the delta rule in float64 NumPy, a token at a time."""

import numpy as np

from tests.reference.decoder import ACTIVATIONS, softmax


def swiglu(x, gate, up, down):
    return (ACTIVATIONS["silu"](x @ gate) * (x @ up)) @ down


def mixture(config, weights, x, capacity=None):
    """One row [token, width] to its output, and the number of choices that were dropped."""
    logits = x @ weights["router.kernel"]
    scores = 1 / (1 + np.exp(-logits)) if config.routed_score_func == "sigmoid" else softmax(logits)
    output, load, dropped = np.zeros(x.shape), np.zeros(config.num_experts), 0
    for token in range(len(x)):
        chosen = np.argsort(-(scores[token] + weights.get("router.bias", 0)))[: config.num_experts_per_tok]
        for expert in chosen:
            load[expert] += 1
            if capacity and load[expert] > capacity:
                dropped += 1
                continue
            share = scores[token, expert] / (scores[token, chosen].sum() if config.norm_topk_prob else 1)
            kernels = (weights[f"experts.{name}_kernel"][expert] for name in ("gate", "up", "down"))
            output[token] += config.routed_scaling_factor * share * swiglu(x[token], *kernels)
    if config.shared_experts:
        output += swiglu(x, *(weights[f"shared.{name}.kernel"] for name in ("gate", "up", "down")))
    return output, dropped


def delta_rule(query, key, value, log_decay, beta):
    """One head of one row."""
    state, outputs = np.zeros((key.shape[1], value.shape[1])), []
    for q, k, v, g, b in zip(query, key, value, log_decay, beta, strict=True):
        state = np.diag(np.exp(g)) @ state
        state = state + b * np.outer(k, v - state.T @ k)
        outputs.append(state.T @ q)
    return np.array(outputs)
