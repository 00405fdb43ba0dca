"""DeepSeek sparse attention in NumPy, one query at a time, from equations 1 to 4 of the DeepSeek V3.2 report."""

import numpy as np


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
