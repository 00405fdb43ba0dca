"""A decoder in float64 NumPy, a head and a token at a time. It reads a config's keys, and shares no code with src."""

import numpy as np

ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-x)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    "relu": lambda x: np.maximum(x, 0),
    "linear": lambda x: x,
}


def softmax(x):
    exponentials = np.exp(x - x.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def capped(x, cap):
    return cap * np.tanh(x / cap) if cap else x


def attention(query, key, value, segments=None, window=None, cap=None):
    """[token, head, dim], for one row."""
    length, heads, _ = query.shape
    output = np.zeros(query.shape)
    for head in range(heads):
        shared = head // (heads // key.shape[1])
        for token in range(length):
            seen = np.arange(max(0, token + 1 - (window or length)), token + 1)
            seen = seen if segments is None else seen[segments[seen] == segments[token]]
            output[token, head] = softmax(capped(key[seen, shared] @ query[token, head], cap)) @ value[seen, shared]
    return output


def rotated(x, theta):
    half = x.shape[-1] // 2
    turns = np.exp(1j * np.arange(len(x))[:, None, None] * theta ** (-np.arange(half) / half))
    pairs = (x[..., :half] + 1j * x[..., half:]) * turns
    return np.concatenate([pairs.real, pairs.imag], -1)


def norm_of(config):
    """Returns a function that applies the RMS norm `name`, if the weights have one."""

    def norm(x, weights, name):
        if f"{name}.scale" not in weights:
            return x
        gain = config.norm_gain_offset + weights[f"{name}.scale"]
        parts = x.reshape(len(x), -1, len(gain))
        root = np.sqrt((parts**2).mean(-1, keepdims=True) + config.normalization_layer_epsilon)
        return (gain * parts / root).reshape(x.shape)

    return norm


def attention_block(config, weights, h, layer, stack="attention", change_value=lambda value: value):
    norm = norm_of(config)
    local = config.attention_pattern[layer % len(config.attention_pattern)] == "L"
    own_theta = local and config.local_rope_max_timescale > 0
    theta = config.local_rope_max_timescale if own_theta else config.rope_max_timescale
    query, key, value = (
        norm(h @ weights[f"{stack}.{name}.kernel"], weights, f"{stack}.{name}_norm").reshape(
            len(h), -1, config.head_dim
        )
        for name in ("query", "key", "value")
    )
    if config.use_qk_norm or not config.fold_query_scale:
        query = query / np.sqrt(config.query_pre_attn_scalar or config.head_dim)
    window, cap = config.sliding_window_size if local else None, config.attn_logits_soft_cap
    mixed = attention(rotated(query, theta), rotated(key, theta), change_value(value), None, window, cap)
    return mixed.reshape(len(h), -1) @ weights[f"{stack}.out.kernel"]


def mlp_block(config, weights, h):
    hidden = 1
    for name, activation in zip(("up", "gate"), reversed(config.mlp_activations), strict=False):
        hidden = hidden * ACTIVATIONS[activation](h @ weights[f"mlp.{name}.kernel"])
    return hidden @ weights["mlp.down.kernel"]


def head(config, params, x):
    matrix = params["embedding" if config.logits_via_embedding else "head"]
    scores = norm_of(config)(x, params, "final_norm") @ matrix.T
    if config.logits_via_embedding and config.normalize_embedding_logits:
        scores = scores / np.sqrt(config.emb_dim)
    return capped(scores, config.final_logits_soft_cap)


def logits(config, params, tokens):
    """Returns [token, vocab] for one document."""
    params, norm = {name: np.asarray(value, np.float64) for name, value in params.items()}, norm_of(config)
    x = params["embedding"][tokens] * (np.sqrt(config.emb_dim) if config.scale_embedding else 1)
    for layer in range(config.num_decoder_layers):
        weights = {name[7:]: value[layer] for name, value in params.items() if name.startswith("layers.")}
        mixed = attention_block(config, weights, norm(x, weights, "pre_attention_norm"), layer)
        x = x + norm(mixed, weights, "post_attention_norm")
        x = x + norm(mlp_block(config, weights, norm(x, weights, "pre_mlp_norm")), weights, "post_mlp_norm")
    return head(config, params, x)


def token_losses(config, params, document):
    return -np.log(softmax(logits(config, params, document[:-1])))[np.arange(len(document) - 1), document[1:]]
