"""One layer of DeepSeek V4's compressed sparse attention on one document, up to its indexer's loss, in NumPy."""

import numpy as np


def unit(x, epsilon):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)


def softmax(x, axis=-1):
    exponentials = np.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


def turned(config, x, position):
    size = config.qk_rope_head_dim
    angles = position * config.compressed_rope_max_timescale ** (-np.arange(0, size, 2) / size)
    pairs = (x[..., -size::2] + 1j * x[..., 1 - size :: 2]) * np.exp(1j * angles)
    return np.concatenate([x[..., :-size], np.stack([pairs.real, pairs.imag], -1).reshape(*x.shape[:-1], size)], -1)


def compressed(config, weights, name, x):
    ratio, entries = config.sparse_compress_ratio, []
    values = x @ weights[f"{name}.key_value.kernel"]
    logits = x @ weights[f"{name}.gate.kernel"] + weights[f"{name}.position_bias"][np.arange(len(x)) % ratio]
    half = values.shape[1] // 2
    for start in range(0, len(x) - ratio + 1, ratio):
        before, own = slice(max(start - ratio, 0), start), slice(start, start + ratio)
        value, logit = (np.concatenate([each[before, :half], each[own, half:]]) for each in (values, logits))
        entry = unit((value * softmax(logit, 0)).sum(0), config.normalization_layer_epsilon)
        entries.append(turned(config, entry * weights[f"{name}.norm.scale"], start))
    return np.array(entries)


def indexer_losses(config, weights, x):
    """Returns each token's KL divergence between attention, summed over its heads, and the indexer's softmax."""
    x, epsilon, losses = x.astype(float), config.normalization_layer_epsilon, np.zeros(len(x))
    narrow = unit(x @ weights["query_down.kernel"], epsilon) * weights["query_rank_norm.scale"]
    keys = unit(x @ weights["key_value.kernel"], epsilon) * weights["key_value_norm.scale"]
    keys = np.array([turned(config, key, position) for position, key in enumerate(keys)])
    entries, own_keys = (compressed(config, weights, name, x) for name in ("compressor", "indexer.compressor"))
    for token in range(config.sparse_compress_ratio - 1, len(x)):
        own_query = (narrow[token] @ weights["indexer.query.kernel"]).reshape(config.indexer_n_heads, -1)
        products = turned(config, own_query, token) @ own_keys[: (token + 1) // config.sparse_compress_ratio].T
        scores = x[token] @ weights["indexer.head_weights.kernel"] @ products.clip(min=0) / own_query.size**0.5
        seen = np.argsort(-scores, kind="stable")[: config.indexer_topk if config.indexer_sparse_training else None]

        query = unit((narrow[token] @ weights["query_up.kernel"]).reshape(-1, config.head_dim), epsilon)
        window = keys[: token + 1][-config.sliding_window_size :]
        logits = turned(config, query, token) @ np.concatenate([entries[seen], window]).T / config.head_dim**0.5
        target = softmax(np.column_stack([logits, weights["sinks"]]))[:, : len(seen)].sum(0)
        target /= target.sum()
        losses[token] = (target * np.log(target / softmax(scores[seen]))).sum()
    return losses
