"""The example plug-ins as whole models in float64 NumPy. Each gives one document's final hidden states."""

import numpy as np

from tests.reference.decoder import attention_block, mlp_block, norm_of


def layers(config, params):
    """Yields each layer's number and weights, and its mixer and MLP as functions with their norms."""
    norm = norm_of(config)
    for number in range(config.num_decoder_layers):
        w = {name[7:]: value[number] for name, value in params.items() if name.startswith("layers.")}

        def mixer(x, w=w, number=number, **options):
            return attention_block(config, w, norm(x, w, "pre_attention_norm"), number, **options)

        yield number, w, mixer, lambda x, w=w: mlp_block(config, w, norm(x, w, "pre_mlp_norm"))


def hyper_connections(config, params, tokens):
    count = config.plugin_options["expansion_rate"]
    streams = [params["embedding"][tokens]] * count
    for number, w, *branches in layers(config, params):
        for offset, stack in enumerate(["mixer_hyper_connections", "feed_forward_hyper_connections"]):
            normed = [norm_of(config)(each, w, f"{stack}.norm") for each in streams]
            dynamic = [w[f"{stack}.gain"] * np.tanh(each @ w[f"{stack}.dynamic"]) for each in normed]
            learned = [(w[f"{stack}.static"][s] + dynamic[s]).T[:, :, None] for s in range(count)]
            read = streams[(2 * number + offset) % count] + sum(learned[s][0] * streams[s] for s in range(count))
            output = branches[offset](read)
            streams = [
                streams[r] + sum(learned[s][2 + r] * streams[s] for s in range(count)) + (1 + learned[r][1]) * output
                for r in range(count)
            ]
    return sum(streams)


def value_embeddings(config, params, tokens):
    x = params["embedding"][tokens]
    for _, w, mixer, mlp in layers(config, params):

        def blended(value, w=w):
            own, looked_up = w["value_embeddings.blend"]
            return own * value + looked_up * w["value_embeddings.table"][tokens].reshape(value.shape)

        x = x + mixer(x, stack="value_embeddings", change_value=blended)
        x = x + mlp(x)
    return x


def unet_skips(config, params, tokens):
    x, skips, depth = params["embedding"][tokens], [], config.num_decoder_layers
    for number, w, mixer, mlp in layers(config, params):
        if number >= depth - depth // 2:
            x = x + w["mixer_unet_skips.gain"] * skips.pop()
        x = x + mixer(x)
        x = x + mlp(x)
        if number < depth // 2:
            skips.append(x)
    return x


def activation_penalty(config, params, tokens, activations=None):
    """Also appends each layer's hidden units to `activations`."""
    x = params["embedding"][tokens]
    for _, w, mixer, _ in layers(config, params):
        x = x + mixer(x)
        hidden = np.maximum(norm_of(config)(x, w, "pre_mlp_norm") @ w["penalized_mlp.up.kernel"], 0)
        if activations is not None:
            activations.append(hidden)
        x = x + hidden @ w["penalized_mlp.down.kernel"]
    return x


def gated_convolution(config, params, tokens):
    x = params["embedding"][tokens]
    for _, w, _, mlp in layers(config, params):
        h, made = norm_of(config)(x, w, "pre_attention_norm"), {}
        for name in ("value", "gate"):
            channels = zip(
                (h @ w[f"gated_convolution.{name}.kernel"]).T, w[f"gated_convolution.{name}_taps"].T, strict=True
            )
            made[name] = np.array([np.convolve(signal, taps)[: len(x)] for signal, taps in channels]).T
        x = x + (made["value"] / (1 + np.exp(-made["gate"]))) @ w["gated_convolution.out.kernel"]
        x = x + mlp(x)
    return x
