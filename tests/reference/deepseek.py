"""A dense decoder with latent attention and multi-token prediction, from the DeepSeek V3 report, in float64 NumPy.

It takes one document, reads a config's keys, and shares no code with src.
"""

import numpy as np

from tests.reference.decoder import ACTIVATIONS, rotated, softmax


def norm(x, gains):
    return gains * x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5)


def logits_of_attention(config, weights, h):
    """[head, query, key], and the values."""
    heads, plain, rank = config.base_num_query_heads, config.qk_nope_head_dim, config.kv_lora_rank
    narrow = norm(h @ weights["attention.query_down.kernel"], weights["attention.query_rank_norm.scale"])
    query = (narrow @ weights["attention.query_up.kernel"]).reshape(len(h), heads, -1)
    narrow = h @ weights["attention.key_value_down.kernel"]
    wide = norm(narrow[:, :rank], weights["attention.key_value_norm.scale"]) @ weights["attention.key_value_up.kernel"]
    key, value = np.split(wide.reshape(len(h), heads, -1), [plain], -1)
    turned, shared = (rotated(x, config.rope_max_timescale) for x in (query[..., plain:], narrow[:, None, rank:]))
    scores = np.einsum("qhd,khd->hqk", query[..., :plain], key) + np.einsum("qhd,kd->hqk", turned, shared[:, 0])
    return np.where(np.tri(len(h)), scores / np.sqrt(query.shape[-1]), -np.inf), value


def layer(config, params, number, x):
    """Also gives each head's largest logit."""
    stacked = (name for name in params if name.startswith("layers.") and ".mtp." not in name)
    weights = {name[7:]: np.float64(params[name][number]) for name in stacked}
    scores, value = logits_of_attention(config, weights, norm(x, weights["pre_attention_norm.scale"]))
    x = x + np.einsum("hqk,khd->qhd", softmax(scores), value).reshape(len(x), -1) @ weights["attention.out.kernel"]
    h = norm(x, weights["pre_mlp_norm.scale"])
    hidden = ACTIVATIONS["silu"](h @ weights["mlp.gate.kernel"]) * (h @ weights["mlp.up.kernel"])
    return x + hidden @ weights["mlp.down.kernel"], scores.max((1, 2))


def run(config, params, document):
    """The losses of the next tokens, those of the tokens further ahead, and the largest logits as [layer, head]."""

    def losses(x, gains, targets):
        return list(-np.log(softmax(norm(x, gains) @ params["head"].T))[np.arange(len(x)), targets])

    x, largest = np.float64(params["embedding"][document[:-1]]), []
    for number in range(config.base_num_decoder_layers):
        x, top = layer(config, params, number, x)
        largest.append(top)
    main, ahead = losses(x, params["final_norm.scale"], document[1:]), []
    x = norm(x, params["final_norm.scale"]) if config.mtp_norm_main_hidden_state else x
    for depth in range(1, min(config.mtp_num_layers + 1, len(document) - 1)):
        own = {name[11:]: value[depth - 1] for name, value in params.items() if name.startswith("layers.mtp.")}
        embedded = norm(params["embedding"][document[depth:-1]], own["embedding_norm.scale"])
        x = np.concatenate([embedded, norm(x[:-1], own["hidden_norm.scale"])], -1) @ own["projection.kernel"]
        x, _ = layer(config, params, config.base_num_decoder_layers + depth - 1, x)
        ahead += losses(x, own["final_norm.scale"], document[depth + 1 :])
    return main, ahead, np.array(largest)
