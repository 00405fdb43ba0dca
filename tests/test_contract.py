"""The parts of the plug-in contract that no example uses: shared arrays, extra sublayers and objectives."""

import json

import numpy as np
import pytest

from maxtext import plan
from maxtext.configs.pyconfig import initialize
from maxtext.data.batch import assemble
from maxtext.errors import InputError
from maxtext.layers.stacks import stacks, takes_branches, without_cache
from maxtext.specs.counts import flops_per_token
from maxtext.specs.model import model_spec
from maxtext.specs.names import weight_names
from tests.models.test_transformer import logits, random_params
from tests.reference import decoder
from tests.test_examples import exact, settings_of
from tests.test_plugins import written
from tests.utils.test_helpers import TINY, arguments, column, program, tiny_config, train

SHARING = """
@plugins.sublayer("echo")
class Echo(Part):
    # Adds what the previous such sublayer read, which for the first is the embedding.
    position = 0

    @classmethod
    def in_layer(cls, config, number):
        return number % 2 == 1

    def weights(self):
        return {"gain": Weight(Init(), one=1)}

    def shares(self):
        return {"echo": Buffer(self.model.emb_dim)}

    def initial_shared(self, weights, embedded, context):
        return {"echo": embedded}

    def forward(self, weights, x, context):
        return Output(weights.gain[...] * context.shared["echo"], shared={"echo": x})
"""


def test_layers_of_one_part_and_an_extra_sublayer_that_shares_an_array(tmp_path):
    patterns = {"attention_pattern": "G-", "feed_forward_pattern": "-D", "base_num_decoder_layers": 4}
    config = tiny_config(plugins=written(tmp_path, SHARING), extra_sublayers="echo", scan_layers=True, **patterns)
    built, tokens = program(config), np.arange(7, 40)
    params, norm = random_params(built), decoder.norm_of(config)
    x = echo = exact(params)["embedding"][tokens[:-1]]
    for pair in range(2):
        w = {name[7:]: value[pair] for name, value in exact(params).items() if name.startswith("layers.")}
        x = x + decoder.attention_block(config, w, norm(x, w, "pre_attention_norm"), 0)
        x, echo = x + w["echo.gain"] * echo, x
        x = x + decoder.mlp_block(config, w, norm(x, w, "pre_mlp_norm"))
    found = logits(built, params, assemble([[tokens]], 1, 32, packed=False).inputs)[0]
    np.testing.assert_allclose(found, decoder.head(config, exact(params), x), atol=1e-4)


def test_a_subclass_of_a_built_in_part_has_its_keys_but_not_its_cache(tmp_path, capsys):
    text = '@plugins.mixer("X")\nclass Other(Attention): ...\n'
    spec = model_spec(tiny_config(plugins=written(tmp_path, text), attention_pattern="X", use_qk_norm=True))
    assert "without effect" not in capsys.readouterr().err
    assert without_cache(spec) == ["other"] and not takes_branches(spec)
    assert takes_branches(model_spec(tiny_config(**settings_of("hyper_connections"))))


def test_a_plug_in_keeps_a_letter_that_a_later_built_in_mixer_has(tmp_path):
    text = '@plugins.mixer("M")\nclass Mamba(Mixer):\n  def forward(self, weights, x, context): return x\n'
    plugin = written(tmp_path, text)
    assert not stacks(model_spec(tiny_config(plugins=plugin, attention_pattern="M")))["mamba"].table
    assert stacks(model_spec(tiny_config(attention_pattern="M")))["mamba"].table
    with pytest.raises(InputError, match="has the built-in mixer M, which the mixer M from"):
        initialize([None, "model_name=nemotron3-nano-30b-a3b", f"plugins={plugin}"])


EXTENDING = """
@plugins.feed_forward("scaled")
class Scaled(Mlp):
    def weights(self):
        return {**super().weights(), "gain": Weight(Init(), one=1)}

@plugins.residual("costly")
class Costly(Residual):
    def forward(self, weights, stream, branch, context):
        return stream + branch(stream)

    def flops(self, length):
        return 1000
"""


def test_an_extended_mlp_is_named_and_a_scheme_without_weights_is_counted(tmp_path):
    spec = model_spec(
        tiny_config(plugins=written(tmp_path, EXTENDING), feed_forward_type="scaled", residual_type="costly")
    )
    assert weight_names(spec)["layers.scaled.gain"].maxtext == "decoder/layers/scaled/gain"
    assert flops_per_token(spec, 32).total - flops_per_token(model_spec(tiny_config()), 32).total == 4 * 1000


DISTILLING = """
import pydantic

class Options(pydantic.BaseModel):
    teacher: str

@plugins.objective("distill", Options)
class Distill(Objective):
    def cross_entropy_weight(self):
        return 0.25

    def frozen_models(self):
        return {"teacher": self.options.teacher}

    def batch_fields(self, batch):
        return {"odd": batch.targets % 2, "sequences": batch.share.size}

    def forward(self, prediction, batch, fields, frozen):
        import jax

        theirs, ours = (jax.nn.log_softmax(each.logits) for each in (frozen["teacher"], prediction))
        divergence = (jax.numpy.exp(theirs) * (theirs - ours)).sum(-1)
        metrics = {"odd": Sum(fields["odd"]), "sequences": Max(fields["odd"] * fields["sequences"])}
        return Output(losses={"kl": Loss(divergence, 0.75)}, metrics=metrics)
"""


@pytest.mark.slow
def test_an_objective_gets_its_batch_fields_and_a_frozen_model_of_another_shape(tmp_path):
    from maxtext.trainers.pre_train.start import load_params

    (tmp_path / "text").write_text("abcdefghij" * 3)
    data = {"dataset_type": "grain", "grain_file_type": "text", "grain_train_files": tmp_path / "text"}
    data |= {"tokenizer_type": "bytes", "add_bos": False, "add_eos": False, "num_epoch": 9, "packing": False}
    data |= {"base_num_decoder_layers": 1, "attention": "dot_product", "steps": 1, "learning_rate": 0}
    train(tmp_path / "teacher", **data, base_mlp_dim=16, init_weights_seed=1)
    step = tmp_path / "teacher/run/checkpoints/0"
    settings = data | {"plugins": written(tmp_path, DISTILLING), "objective": "distill", "rows_per_pass": 2}
    records = train(tmp_path, **settings, teacher=step)

    tokens, log_probabilities = np.frombuffer(b"abcdefghij" * 3, np.uint8), []
    for config, source in ((tiny_config(**data, base_mlp_dim=16), step), (tiny_config(**data), tmp_path / "run")):
        params = load_params(program(config), str(source))
        log_probabilities.append(np.log(decoder.softmax(decoder.logits(config, params, tokens[:-1]))))
    theirs, ours = log_probabilities
    divergence, entropy = (np.exp(theirs) * (theirs - ours)).sum(1).mean(), -ours[np.arange(29), tokens[1:]].mean()
    assert column(records, "learning/kl_unscaled") == pytest.approx([divergence], rel=1e-5)
    assert column(records, "learning/lm_loss") == pytest.approx([entropy], rel=1e-5)
    assert column(records, "learning/loss") == pytest.approx([0.25 * entropy + 0.75 * divergence], rel=1e-5)
    assert (records[0]["learning/odd"], records[0]["learning/sequences"]) == (14, 4)

    with pytest.raises(InputError, match=f"frozen model teacher must be one step.*{step}"):
        program(tiny_config(**settings, teacher=tmp_path / "teacher/run"))
    report = tmp_path / "plan.json"
    plan.main([None, *arguments(**TINY | settings, teacher=step, compile_topology="h100-1", report_file=report)])
    # Two tables, the four projections of attention, three of the MLP, and three norms.
    assert json.loads(report.read_text())["frozen_parameters"] == 32 * (2 * 264 + 2 * 32 + 2 * 16 + 3 * 16 + 3)


BLOCK = '@plugins.feed_forward("x")\nclass X(FeedForward):\n  def forward(self, weights, x, context):\n    return {}\n'
SCHEME = (
    '@plugins.residual("x")\nclass X(Residual):\n  def forward(self, weights, x, branch, context):\n    return {}\n'
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BLOCK.format("Output(x, losses={'a': x.sum()})"), r"line 5: X.forward: a must be Loss\(values\)"),
        (BLOCK.format("Output(x, metrics={'a': Loss(x[..., 0])})"), r"a must be Mean\(values\)"),
        (BLOCK.format("Output(x, metrics={'a': Mean(x)})"), r"a values of shape \(4, 32\), and gave \(4, 32, 32\)"),
        (BLOCK.format("Output(x, losses={'a': Loss(x[..., 0], x.sum())})"), "line 6: .*must be a Python number"),
        (BLOCK.format("Output(x, shared={'a': x})"), r"it shares a, which its method shares\(\) must declare"),
        (SCHEME.format("x"), "line 5: X.forward: it must call branch once, and called it 0 times"),
        (SCHEME.format("[branch(x)]"), "it must give a stream of shape"),
        (SCHEME.format("branch(x[0])"), "it must give its branch an array of shape"),
    ],
)
def test_a_wrong_result_is_reported_by_file_and_line(text, message, tmp_path):
    key = "residual_type" if "Residual" in text else "feed_forward_type"
    with pytest.raises(InputError, match=message):
        program(tiny_config(plugins=written(tmp_path, text), **{key: "x"})).trace_train_step()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"feed_forward_pattern": "DE"}, "An E in feed_forward_pattern and num_experts above 1 need each other"),
        ({"attention_pattern": "G-", "feed_forward_pattern": "D-"}, "Layer 1 has neither a mixer nor a feed-forward"),
        ({"residual_type": "plane"}, "residual_type=plane is not supported. Did you mean plain"),
        ({"extra_sublayers": "layer_scalar"}, "cannot name layer_scalar, which is built in"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(InputError, match=message):
        model_spec(tiny_config(**settings))
