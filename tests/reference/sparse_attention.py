"""DeepSeek sparse attention in NumPy, one query at a time, from equations 1 to 4 of the DeepSeek V3.2 report."""

from collections import Counter

import numpy as np

from tests.reference.decoder import ACTIVATIONS, rotated
from tests.reference.deepseek import logits_of_attention, norm


def softmax(logits):
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def index_scores(query, key, weights):
    """Scores keys [entry, dim] for one query [head, dim]."""
    return weights @ np.maximum(query @ key.T, 0)


def best(scores, visible, count):
    return sorted(sorted(visible, key=lambda entry: -scores[entry])[:count])


def attend(query, key, value, entries, sinks=None):
    """Returns one query's output [head, dim] and its probabilities [head, entry] over the listed entries."""
    key, value = (np.repeat(x[entries], len(query) // x.shape[1], axis=1) for x in (key, value))
    logits = np.einsum("hd,khd->hk", query, key)
    weights = softmax(logits) if sinks is None else softmax(np.column_stack([logits, sinks]))[:, :-1]
    return np.einsum("hk,khd->hd", weights, value), weights


def divergence(attention, scores):
    """Returns KL(p, softmax(scores)), where p is attention [head, entry], summed over heads and L1-normalized."""
    p = attention.sum(0) / attention.sum()
    return (p * np.log(p / softmax(scores))).sum()


def run(config, params, document):
    """Returns one document's logits and each layer's KL divergences, for a dense decoder with sparse attention."""
    x, divergences, used = np.float64(params["embedding"][document]), [], Counter()
    warm_up = config.indexer_loss_scaling_factor and not config.indexer_sparse_training
    for number in range(config.base_num_decoder_layers):
        stack = (
            "attention" if config.use_index_share and config.index_share_pattern[number] == "S" else "sparse_attention"
        )
        weights = {}
        for name, value in params.items():
            if name.startswith(f"layers.{stack}."):
                weights["attention." + name.split(".", 2)[2]] = np.float64(value[used[stack]])
            elif name.startswith(("layers.mlp.", "layers.pre_")):
                weights[name.removeprefix("layers.")] = np.float64(value[number])
        used[stack] += 1
        h = norm(x, weights["pre_attention_norm.scale"])
        if stack == "sparse_attention":
            scores = scores_of_layer(config, weights, h)
        logits, value = logits_of_attention(config, weights, h)
        mixed, layer = [], []
        for t in range(len(x)):
            seen = best(scores[t], range(t + 1), len(x) if warm_up else config.indexer_topk)
            attention = softmax(logits[:, t, seen])
            mixed.append(np.einsum("hk,khd->hd", attention, value[seen]).ravel())
            layer.append(divergence(attention, scores[t][seen]))
        divergences.append(layer)
        x = x + np.array(mixed) @ weights["attention.out.kernel"]
        h = norm(x, weights["pre_mlp_norm.scale"])
        hidden = ACTIVATIONS["silu"](h @ weights["mlp.gate.kernel"]) * (h @ weights["mlp.up.kernel"])
        x = x + hidden @ weights["mlp.down.kernel"]
    return norm(x, params["final_norm.scale"]) @ params["head"].T, np.array(divergences)


def scores_of_layer(config, weights, h):
    def with_rope(x):
        turned, plain = np.split(x, [config.qk_rope_head_dim], -1)
        return np.concatenate([rotated(turned, config.rope_max_timescale), plain], -1)

    own = {name.removeprefix("attention.indexer."): value for name, value in weights.items()}
    narrow = norm(h @ weights["attention.query_down.kernel"], weights["attention.query_rank_norm.scale"])
    query = with_rope((narrow @ own["query.kernel"]).reshape(len(h), config.indexer_n_heads, -1))
    key = h @ own["key.kernel"]
    key = (key - key.mean(1, keepdims=True)) / np.sqrt(key.var(1, keepdims=True) + 1e-6)
    key = with_rope((key * own["key_gain"] + own["key_bias"])[:, None])[:, 0]
    factors = h @ own["weights.kernel"] / np.sqrt(config.indexer_n_heads * config.indexer_head_dim)
    return [index_scores(query[t], key, factors[t]) for t in range(len(h))]
