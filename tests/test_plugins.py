import json
import os
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from maxtext import export, launch, optimizers, plan, registry
from maxtext.configs import serialized
from maxtext.configs.pyconfig import initialize
from maxtext.data.batch import assemble
from maxtext.errors import InputError
from maxtext.layers.moe.router import route
from maxtext.layers.stacks import stacks
from maxtext.models.context import context_of
from maxtext.models.declared import Declared
from maxtext.models.weights import bind, declared
from maxtext.specs import counts, splits
from maxtext.specs.layout import layout
from maxtext.specs.model import model_spec
from tests.parallel.test_layouts import PACKED, assert_same, loss_and_gradients
from tests.utils.sources import loader
from tests.utils.test_helpers import TINY, arguments, column, command, maths, program, tiny_config, train

EXAMPLES = Path(__file__).parents[1] / "examples"
MIXER, ROUTER, LION = (EXAMPLES / name / "plugin.py" for name in ("short_convolution", "cosine_router", "lion"))
CONVOLVING = {"plugins": MIXER, "attention_pattern": "CG"}
ROUTING = {"plugins": ROUTER, "router_type": "cosine", "num_experts": 4, "num_experts_per_tok": 2, "cosine_dim": 4}
ALL = CONVOLVING | ROUTING | {"plugins": f"[{MIXER},{ROUTER},{LION}]", "opt_type": "lion"}


def written(folder, text, name="plugin.py"):
    (folder / name).write_text(f"from maxtext import plugins\nfrom maxtext.plugins import *\n{text}")
    return folder / name


def one_part(name, settings, batch):
    """Returns the part, its module with random weights, those weights, an input, and the batch's context."""
    built, draws = program(tiny_config(**settings)), np.random.default_rng(0)
    part = stacks(built.spec)[name]
    module = Declared(built.spec, part.table)
    weights = {name: draws.normal(0, 0.3, each.shape).astype("f4") for name, each in declared(module).items()}
    context = context_of(built.spec, built.model.target, batch.inputs, batch.positions, batch.segments, None, None)
    return part, bind(module, weights), weights, draws.normal(size=(1, 32, 32)).astype("f4"), context


def test_the_examples_compute_what_numpy_does():
    batch = assemble([[np.arange(13), np.arange(21)]], 1, 32, packed=True)
    part, mixer, w, x, context = one_part("short_convolution", CONVOLVING, batch)
    found = jax.jit(lambda x: part.forward(mixer, x, context))(x)[0]
    for document in (slice(0, 12), slice(12, 32)):
        own = x[0, document]
        gated = (own @ w["gate_in.kernel"]) * (own @ w["value.kernel"])
        mixed = np.array([np.convolve(gated[:, c], w["taps"][:, c])[: len(own)] for c in range(32)]).T
        np.testing.assert_allclose(found[document], (own @ w["gate_out.kernel"] * mixed) @ w["out.kernel"], atol=1e-3)

    part, moe, w, x, context = one_part("moe", ROUTING, batch)
    tokens, keys = x[0] @ w["router.down"], w["router.keys"]
    cosines = tokens @ keys / np.outer(np.linalg.norm(tokens, axis=1), np.linalg.norm(keys, axis=0))
    scores = np.exp(cosines / np.exp(w["router.log_temperature"]))
    choices, shares = jax.jit(lambda x: route(part.model, part.moe, moe.router, x, context).value)(x)
    np.testing.assert_array_equal(choices[0], np.argsort(-scores)[:, :2])
    best = -np.sort(-scores)[:, :2]
    np.testing.assert_allclose(shares[0], best / best.sum(1, keepdims=True), atol=1e-5)

    settings = {"plugins": LION, "opt_type": "lion", "lr_schedule_type": "constant", "warmup_steps": 0, "lion_b1": 0.5}
    lion = optimizers.build(tiny_config(**settings, adam_weight_decay=0), ()).transformation
    params = {"w": np.zeros(2, "f4")}
    _, state = lion.update({"w": np.float32([100, 100])}, lion.init(params), params)  # The momentum is now 1.
    np.testing.assert_allclose(lion.update({"w": np.float32([-0.9, -1.1])}, state, params)[0]["w"], [-0.01, 0.01])


@pytest.mark.parametrize(
    ("kind", "base", "side", "settings"),
    [
        ("router", "Router", "mlp", {"router_type": "odd", "num_experts": 4, "num_experts_per_tok": 2}),
        ("feed_forward", "FeedForward", "vocab", {"feed_forward_type": "odd"}),
    ],
)
def test_a_projection_that_cannot_be_split_evenly_is_refused(tmp_path, kind, base, side, settings):
    text = f"""
@plugins.{kind}("odd")
class Odd({base}):
    def weights(self):
        return {{"down": Projection("mlpwo", {side}=33, embed=32)}}

    def forward(self, weights, x, context):
        return x
"""
    plugin = written(tmp_path, text)
    config = tiny_config(**settings, plugins=plugin, ici_tensor_parallelism=2, use_collective_matmul=True)
    with pytest.raises(InputError, match=f"must divide .*down.kernel's {side}=33"):
        splits.check(config, model_spec(config), layout(config, 2, 1))


def test_a_plug_in_is_counted_and_planned_without_jax(tmp_path):
    ours, plain = model_spec(tiny_config(**CONVOLVING, conv_taps=5)), model_spec(tiny_config())
    added = 4 * 32 * 32 + 5 * 32 - (2 * 32 * 32 + 2 * 32 * 16)  # In place of one layer's attention.
    assert counts.parameters(ours) - counts.parameters(plain) == added
    assert counts.flops_per_token(ours, 32).weights - counts.flops_per_token(plain, 32).weights == 6 * added

    script = "import sys; from maxtext import plan; plan.main(sys.argv); assert 'jax' not in sys.modules"
    (tmp_path / "planning.py").write_text(script)
    words = arguments(**TINY | ALL, compile_topology="h100-1")
    result = command("planning", *words, "report_file=lion.json", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    plan.main([None, *words, "opt_type=adamw", f"report_file={tmp_path}/adamw.json"])
    lion, adamw = (json.loads((tmp_path / f"{name}.json").read_text()) for name in ("lion", "adamw"))
    assert lion["parameters"] == sum(x.size for x in program(tiny_config(**ALL)).weights.values())
    assert adamw["peak_bytes_per_device"] - lion["peak_bytes_per_device"] == pytest.approx(
        4 * lion["parameters"], abs=2
    )


@pytest.mark.cpu_only
@pytest.mark.slow
def test_a_mesh_does_not_change_a_plug_ins_gradients(eight_devices):
    """end_to_end/test_many_layouts.py tries every axis."""
    settings = PACKED | ALL | {"attention_pattern": "C", "base_num_decoder_layers": 1}
    mesh = {"ici_tensor_parallelism": 2, "ici_context_parallelism": 2, "ici_expert_parallelism": 2}
    assert_same(eight_devices(loss_and_gradients, settings | mesh, 8), loss_and_gradients(settings, 1))


def test_a_run_resumes_with_its_plug_ins_and_its_checkpoint_never_imports_them(tmp_path, capsys):
    mark = tmp_path / "imported"
    (mixer := tmp_path / "mixer.py").write_text(f"{MIXER.read_text()}\nopen({str(mark)!r}, 'w').close()\n")
    settings = {"plugins": f"[{mixer},{LION}]", "attention_pattern": "C", "opt_type": "lion", "checkpoint_period": 3}
    settings |= {"base_num_decoder_layers": 1, "learning_rate": 0.003}
    whole = train(tmp_path, **settings)
    assert whole[-1]["learning/loss"] < whole[0]["learning/loss"]
    shutil.rmtree(tmp_path / "run/checkpoints/5")
    with pytest.raises(InputError, match=r"conv_taps.: 3.*conv_taps.: 2"):
        train(tmp_path, **settings, conv_taps=2)
    mixer.write_text(mixer.read_text() + "# Edited.\n")
    assert maths(train(tmp_path, **settings)) == maths(whole)
    assert f"the code of the mixer C from {mixer} has changed" in capsys.readouterr().err

    mark.unlink()
    mixer.write_text(mixer.read_text() + "# So that it would run again.\n")
    for more in ({}, {"run_name": "other", "load_parameters_path": tmp_path / "run", "metrics_file": ""}):
        with pytest.raises(InputError, match=f"needs the mixer C of the plug-in {mixer}"):
            train(tmp_path, **more)
    with pytest.raises(InputError, match=f"No Hugging Face class computes C of the plug-in {mixer}"):
        export.main([None, tmp_path / "run", tmp_path / "hf"])
    export.main([None, tmp_path / "run", tmp_path / "plain", "--plain"])
    assert load_file(*(tmp_path / "plain").glob("*.safetensors"))["layers.short_convolution.taps"].shape == (1, 3, 32)
    assert not mark.exists()


OTHERS = """
import pydantic

class Options(pydantic.BaseModel):
    separator: str = "|"

@plugins.data_format("parted", Options)
def parted(path, options):
    return path.read_text().split(options.separator)

@plugins.metric_writer("losses")
def losses(config, first_step):
    with open(config.run_directory / "losses.txt", "a") as file:
        yield lambda step, record: "learning/loss" in record and print(record["learning/loss"], file=file)

@plugins.feed_forward("squared")
class Squared(plugins.FeedForward):
    def weights(self):
        return {"up": Projection("mlpwi_1", embed=32, mlp=8), "down": Projection("mlpwo", mlp=8, embed=32)}

    def forward(self, weights, x, context):
        return weights.down(weights.up(x, context) ** 2, context)
"""


def test_a_format_a_writer_and_a_feed_forward_part(tmp_path):
    (tmp_path / "text").write_text("abc;de;fghi")
    settings = {"plugins": written(tmp_path, OTHERS), "metric_writers": "losses", "feed_forward_type": "squared"}
    settings |= {"dataset_type": "grain", "grain_file_type": "parted", "grain_train_files": tmp_path / "text"}
    settings |= {"separator": ";", "tokenizer_type": "bytes", "add_bos": False, "packing": False, "num_epoch": 2}
    rows = train(tmp_path, **settings, steps=2, per_device_batch_size=3, base_num_decoder_layers=1)
    assert column(rows, "learning/total_weights") == [9, 9]  # Each byte predicts the next, or the end.
    assert list(map(float, (tmp_path / "run/losses.txt").read_text().split())) == column(rows, "learning/loss")
    assert counts.part("squared", model_spec(tiny_config(**settings))) == (2 * 32 * 8, 0, 0)


def test_a_fingerprint_that_is_no_text_is_refused(tmp_path):
    text = 'class Lines(list):\n  fingerprint = b"0"\n@plugins.data_format("lines")\ndef lines(path): return Lines("a")'
    plugin = written(tmp_path, text)
    with pytest.raises(InputError, match="fingerprint of its documents must be a str"):
        loader(1, plugins=plugin, grain_file_type="lines", grain_train_files=plugin)


PART = '@plugins.mixer("X")\nclass Broken(plugins.Mixer):\n  def forward(self, weights, x, context):\n    return {}\n'
KEYED = "import pydantic\nclass Options(pydantic.BaseModel): {}\n" + PART.format("x").replace('"X"', '"X", Options')


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = (\n", "plugin.py, line 3: SyntaxError"),
        ("\nimport nothing_like_this\n", "plugin.py, line 4: ModuleNotFoundError"),
        (PART.format("x").replace('"X"', '"G"'), "plugin.py, line 3: .*mixer G is built in"),
        ('@plugins.mixer("X")\nclass Empty(plugins.Mixer): ...\n', "plugin.py, line 3: .*needs a method forward"),
        (PART.format("x @ x[0, :3]"), "plugin.py, line 6: TypeError: dot_general"),
        (PART.format("weights.absent"), "plugin.py, line 6: AttributeError"),
        (PART.format("x[0]"), r"plugin.py, line 5: Broken.forward: .*\(4, 32, 32\), and gave \(32, 32\)"),
        (PART.format("x\n  def weights(self): return [1]"), "plugin.py, line 7: Broken.weights: it must give a dict"),
        (PART.format("x\n  def weights(self): return {'a': Projection('q', a=1, b=2)}"), "line 7: .*its role"),
        (PART.format("x\n  def __init__(self): ..."), "line 3: .*must have no __init__"),
        (2 * PART.format("x"), "line 7: .*another mixer named X"),
        (KEYED.format("cap: float = float('inf')"), "cap: the keys of the mixer X .* come back from JSON"),
        (KEYED.format("k: int = pydantic.Field(1, alias='kk')"), "line 5: .*the key k has an alias"),
        (KEYED.format("steps: int = 1"), "steps is a key of the trainer's"),
        (PART.format("x\n  name = 'mlp'"), "'mlp', the name of the mixer X from .*plugin.py"),
    ],
)
def test_a_broken_plug_in_is_reported_by_file_and_line(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        program(tiny_config(plugins=written(tmp_path, text), attention_pattern="X")).trace_train_step()


MISFITS = """
import optax, pydantic, typing

class Options(pydantic.BaseModel):
    conv_taps: typing.Literal[1, 2] = 1

@plugins.optimizer("stateless", Options)
def stateless(config, schedule, decayed):
    return optax.GradientTransformation(lambda params: (), lambda gradients, state, params: gradients)

@plugins.metric_writer("bare")
def bare():
    yield
"""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"opt_type": "stateless", "conv_taps": 2}, r"line 9: stateless: its update must give \(updates, state\)"),
        ({"opt_type": "stateless", "attention_pattern": "C"}, "conv_taps is a key of both the mixer C .* optimizer"),
        ({"metric_writers": "bare"}, "line 13: bare: it must yield a function"),
    ],
)
def test_plug_ins_that_do_not_fit_are_named(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, plugins=f"[{written(tmp_path, MISFITS)},{MIXER}]", base_num_decoder_layers=1, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"plugins": "absent.py"}, "absent.py does not exist"),
        ({"plugins": "no_such_module"}, "no module no_such_module"),
        ({"attention_pattern": "CG"}, r"The C in attention_pattern=CG is not supported.*plugins="),
        ({"attention_pattern": "GGZ"}, "The Z in attention_pattern"),
        (CONVOLVING | {"conv_tap": 2}, "Unknown key conv_tap.*Did you mean conv_taps"),
        (CONVOLVING | {"conv_taps": 0}, "conv_taps: .*greater than or equal to 1"),
        (CONVOLVING | {"plugin_options": "{taps: 2}"}, "no plug-in has the key taps"),
        ({"metric_writers": "tensorboard"}, "Set enable_tensorboard"),
    ],
)
def test_bad_settings_are_named(settings, message):
    tiny_config(**CONVOLVING)  # What one job has loaded is not there for the next.
    with pytest.raises(InputError, match=message):
        tiny_config(**settings)


def test_a_plug_in_that_nothing_chooses_is_noted(capsys):
    tiny_config(plugins=MIXER, conv_taps=2)
    assert f"conv_taps (needs a C in attention_pattern); {MIXER} (needs a C" in capsys.readouterr().err


def test_a_file_with_a_byte_order_mark_and_crlf_loads_from_beside_its_config(tmp_path, monkeypatch):
    (tmp_path / "Mixer.PY").write_bytes(b"\xef\xbb\xbf" + MIXER.read_bytes().replace(b"\n", b"\r\n"))
    (tmp_path / "run.yml").write_text("plugins: Mixer.PY\nattention_pattern: c\n")
    monkeypatch.chdir("/")
    assert initialize([None, tmp_path / "run.yml"]).plugin_options == {"conv_taps": 3}


def test_an_installed_package_needs_no_setting(tmp_path):
    shutil.copy(LION, tmp_path / "their_lion.py")
    (info := tmp_path / "their_lion-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: their-lion\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[{registry.ENTRY_POINTS}]\nlion = their_lion\n")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    result = command("maxtext.plan", "compile_topology=h100-8", "opt_type=lion", "lion_b2=0.9", env=variables)
    assert result.returncode == 0, result.stderr


def test_launch_carries_the_file(tmp_path, capsys):
    shutil.copytree(MIXER.parent, tmp_path / "mine")
    words = [tmp_path / "mine/run.yml", "run_name=a", "compile_topology=v6e-8", "base_output_directory=gs://b/c"]
    launch.main([None, *words, "--cluster", "c", "--docker-image", "i", "--dry-run"])
    in_pod = json.loads(capsys.readouterr().out)[-1].split()[4:]
    shutil.rmtree(tmp_path / "mine")
    config = initialize([None, *in_pod])
    assert in_pod[-1].startswith(serialized.FLAG) and Path(config.plugins[0]).read_text() == MIXER.read_text()
    assert "short_convolution" in model_spec(config).owners and config.plugin_options == {"conv_taps": 4}
