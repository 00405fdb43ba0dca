"""The example plug-ins that change the model. Their layouts, resumes and plans are in end_to_end/test_examples.py."""

from pathlib import Path

import jax
import numpy as np
import pytest

from maxtext.configs.pyconfig import initialize
from maxtext.data.batch import assemble
from maxtext.evaluation.generation import Decoder, sampling_of
from maxtext.specs import counts
from maxtext.specs.model import model_spec
from maxtext.trainers.step import summed_gradients
from tests.models.test_transformer import logits, random_params
from tests.reference import decoder, examples
from tests.utils.test_helpers import program, tiny_config

EXAMPLES = Path(__file__).parents[1] / "examples"
SELECTING = {
    "hyper_connections": {"residual_type": "hyper_connections", "expansion_rate": 3},
    "value_embeddings": {"attention_pattern": "V"},
    "unet_skips": {"residual_type": "unet_skips"},
    "activation_penalty": {"feed_forward_type": "penalized", "penalty_weight": 0.5},
    "gated_convolution": {"attention_pattern": "C", "kernel_width": 3},
}


def settings_of(name):
    return SELECTING[name] | {"plugins": EXAMPLES / name / "plugin.py"}


def exact(params):
    return {name: value.astype(np.float64) for name, value in params.items()}


def test_each_example_is_short():
    lengths = {path.parent.name: len(path.read_text().splitlines()) for path in EXAMPLES.glob("*/plugin.py")}
    assert SELECTING.keys() < lengths.keys() and max(lengths.values()) <= 80


@pytest.mark.parametrize("name", SELECTING)
def test_each_packed_document_gets_the_logits_that_numpy_gives_it_alone(name):
    config = tiny_config(**settings_of(name), base_num_decoder_layers=5, scan_layers=True, attention="dot_product")
    built, draws = program(config), np.random.default_rng(0)
    params, documents = random_params(built), [draws.integers(264, size=size) for size in (13, 18)]
    batch = assemble([documents], 1, 32, packed=True)
    found = logits(built, params, batch.inputs, batch.positions, batch.segments)[0]
    hidden = np.concatenate([getattr(examples, name)(config, exact(params), each[:-1]) for each in documents])
    np.testing.assert_allclose(found[:29], decoder.head(config, exact(params), hidden), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "added"),
    [
        ("hyper_connections", 4 * (32 + 3 * 5 + 32 * 5 + 5)),
        ("value_embeddings", 2 * (264 * 16 + 2)),
        ("unet_skips", 4),
        ("activation_penalty", -2 * 32 * 48),  # It has no gate.
        ("gated_convolution", 2 * (3 * 32 * 32 + 2 * 3 * 32 - 2 * 32 * 32 - 2 * 32 * 16)),
    ],
)
def test_its_parameters_are_counted(name, added):
    ours, plain = model_spec(tiny_config(**settings_of(name))), model_spec(tiny_config())
    assert counts.parameters(ours) - counts.parameters(plain) == added


def test_the_penalty_and_its_metrics_leave_out_padding_and_reach_the_gradient():
    config = tiny_config(**settings_of("activation_penalty"), rows_per_pass=2, attention="dot_product")
    built, draws = program(config), np.random.default_rng(0)
    params, documents = random_params(built), [draws.integers(264, size=size) for size in (4, 30, 11)]
    batch = built.place(assemble([[each] for each in documents], 4, 32, packed=False))

    def by_numpy(params):
        """Returns the summed loss, and the hidden units of all layers and tokens."""
        total, units = 0, []
        for each in documents:
            scores = decoder.head(config, params, examples.activation_penalty(config, params, each[:-1], units))
            total -= np.log(decoder.softmax(scores))[np.arange(len(each) - 1), each[1:]].sum()
        return total + 0.5 * np.concatenate(units).mean(1).sum(), np.concatenate(units)

    @jax.jit
    def step(params, batch):
        gradients, _, aux = summed_gradients(built.model, built.loss, params, batch, jax.random.key(0))
        return gradients, {
            name: each.reduction.summary(each.values, built.loss.totals(batch)) for name, each in aux.items()
        }

    (gradients, summary), units = step(params, batch), by_numpy(exact(params))[1]
    assert summary["activation_penalty"]["value"] == pytest.approx(2 * units.mean(), rel=1e-5)  # Two layers.
    assert summary["max_activation"]["value"] == pytest.approx(units.max(), rel=1e-5)
    np.testing.assert_allclose(summary["active_fraction"]["total and count"], [(units > 0).sum() / 48, 84], rtol=1e-5)

    name = "layers.penalized_mlp.up.kernel"
    direction = draws.normal(size=params[name].shape)
    ahead, behind = (by_numpy(exact(params) | {name: params[name] + size * direction})[0] for size in (1e-7, -1e-7))
    assert (gradients[name] * direction).sum() == pytest.approx((ahead - behind) / 2e-7, rel=1e-3)


@pytest.mark.parametrize("name", ["gated_convolution", "hyper_connections", "value_embeddings"])
def test_generation_with_the_cache_picks_the_tokens_that_numpy_picks(name):
    config = tiny_config(**settings_of(name), max_target_length=16)
    built = program(config)
    params, prompts = random_params(built), [[5, 9, 200, 31, 7], [77]]
    generate = Decoder(built, params, 264)
    assert generate.cached
    for text, new in zip(prompts, generate(prompts, 5, sampling_of(config), lambda _: False, [0, 0]), strict=True):
        hidden = getattr(examples, name)(config, exact(params), np.array(text + new[:-1]))
        assert new == decoder.head(config, exact(params), hidden).argmax(1)[-5:].tolist()


def test_the_recipe_for_fewer_tokens_can_be_a_jobs_base(tmp_path):
    (tmp_path / "job.yml").write_text(f"base_config: {EXAMPLES / 'fewer_tokens.yml'}\nbase_num_decoder_layers: 2\n")
    weights = program(initialize([None, tmp_path / "job.yml"])).weights
    assert {"taps", "table"} <= {name.rpartition(".")[2] for name in weights}
