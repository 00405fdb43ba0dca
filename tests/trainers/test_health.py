"""The metrics of layers and of data sources are NumPy's on any mesh, and a divergence names its first tensor."""

import json
from contextlib import closing
from functools import cache

import jax
import numpy as np
import pytest

from maxtext.data.batch import assemble, with_sources
from maxtext.data.loader import Loader
from maxtext.data.mixing import data_source
from maxtext.errors import Diverged
from maxtext.metrics.report import Reporter
from maxtext.metrics.sources import by_source, source_losses
from maxtext.trainers import health
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.pre_train.step_log import StepLog
from tests.reference import decoder, experts
from tests.utils.test_helpers import column, maths, text_settings, tiny_config, train, write_documents

LAYERS, ROWS = 4, 8
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "base_num_decoder_layers": LAYERS, "max_segments_per_seq": 2}
ROUTED |= {"load_balance_loss_weight": 0, "fold_query_scale": False, "record_internal_nn_metrics": 1}
MIXTURE = {"dataset_type": "grain", "grain_file_type": "jsonl", "tokenizer_type": "bytes"}
MIXTURE |= {"grain_train_files": "a,1;b,1"}
SOURCES = np.resize([0, 1, 70, 70, 1], 2 * ROWS)  # Of the documents.
SGD = {"opt_type": "sgd", "lr_schedule_type": "constant", "warmup_steps": 0, "learning_rate": 0.5}
SGD |= {"gradient_clipping_threshold": 0}


def documents():
    random = np.random.default_rng(0)
    return [random.integers(264, size=size) for size in random.integers(2, 9, 2 * ROWS)]


@cache
def compiled(devices, **settings):
    rows = ROWS / devices / settings.get("gradient_accumulation_steps", 1)
    layout = {"ici_fsdp_parallelism": 1, "per_device_batch_size": rows, "scan_layers": True}
    built = Program(tiny_config(**ROUTED | MIXTURE | SGD | layout | settings), jax.devices()[:devices])
    return built, built.compile(built.trace_train_step().lower())


def one_step(settings, devices, planted=None):
    """Returns the record of a step, with the weights before and after it. `planted` scales layers' weights."""
    (built, step), random, texts, record = compiled(devices, **settings), np.random.default_rng(1), documents(), {}
    old = {name: random.normal(name.endswith("scale"), 0.2, x.shape).astype("f4") for name, x in built.weights.items()}
    for (name, layer), factor in (planted or {}).items():
        old[name][layer] *= factor
    state = built.initial_state(jax.device_put(old, {name: x.sharding for name, x in built.weights.items()}))
    rows = list(zip(texts[::2], texts[1::2], strict=True))
    state, stats = step(state, built.place(with_sources(assemble(rows, ROWS, 32, True), rows, SOURCES.reshape(-1, 2))))

    def make_record(number, stats, timing):
        reporter = Reporter(built.config, built.spec, built.layout, None)
        return reporter.training(number, stats, timing) | source_losses(range(99), stats)

    with closing(StepLog(lambda number, own: record.update(own), make_record)) as log:
        log.add(0, stats, 0, 0)
        log.flush()
    return record, old, jax.device_get(state.params)


def forward(params):
    """Returns the tokens' losses, the outputs [layer, token, emb], and how often each layer chose each expert."""
    config = tiny_config(**ROUTED)
    norm, losses, outputs, counts = decoder.norm_of(config), [], [[] for _ in range(LAYERS)], np.zeros((LAYERS, 4))
    for document in documents():
        x = params["embedding"][document[:-1]]
        for layer in range(LAYERS):
            own = {name[7:]: value[layer] for name, value in params.items() if name.startswith("layers.")}
            x = x + decoder.attention_block(config, own, norm(x, own, "pre_attention_norm"), layer)
            normed, moe = norm(x, own, "pre_mlp_norm"), {name[4:]: own[name] for name in own if name[:4] == "moe."}
            np.add.at(counts[layer], np.argsort(-normed @ moe["router.kernel"])[:, :2], 1)
            x = x + experts.mixture(config, moe, normed)[0]
            outputs[layer].extend(x)
        losses.extend(-np.log(decoder.softmax(decoder.head(config, params, x))[np.arange(len(x)), document[1:]]))
    return np.array(losses), np.array(outputs), counts


def of_layer(params, layer):
    return np.concatenate([x[layer].ravel() for name, x in params.items() if name.startswith("layers.")])


def by_numpy(old, new):
    """Returns the metrics. SGD moves against the gradient, so the slope of the loss that way is its norm."""
    old = {name: x.astype(np.float64) for name, x in old.items()}
    (losses, outputs, counts), sources = forward(old), np.repeat(SOURCES, [len(each) - 1 for each in documents()])
    wanted = {f"data/{source}/loss": losses[sources == source].mean() for source in SOURCES}
    for layer in range(LAYERS):
        update = np.linalg.norm(of_layer(new, layer) - of_layer(old, layer))
        moved = {name: x.copy() for name, x in old.items()}
        for name in (name for name in old if name.startswith("layers.")):
            moved[name][layer] += 1e-7 * (new[name][layer] - old[name][layer]) / update
        own = {
            "grad_norm": (losses - forward(moved)[0]).mean() / 1e-7,
            "update_norm": update,
            "weight_norm": np.linalg.norm(of_layer(new, layer)),
            "activation_rms": np.sqrt(np.mean(outputs[layer] ** 2)),
            "expert_load_max": counts[layer].max() / counts[layer].mean(),
            "expert_load_min": counts[layer].min() / counts[layer].mean(),
        }
        wanted |= {f"layers/{layer:02}/{name}": value for name, value in own.items()}
    return wanted


def of_health(record):
    return {name: value for name, value in record.items() if name.startswith(("layers/", "data/"))}


@pytest.fixture(scope="module")
def on_one_device():
    record, old, new = one_step({}, 1)
    return record, by_numpy(old, new)


def test_the_metrics_of_layers_and_sources_are_numpys(on_one_device):
    record, wanted = on_one_device
    assert of_health(record) == pytest.approx(wanted, rel=1e-4)


MESHES = {
    "fsdp and experts": {"ici_fsdp_parallelism": 2, "ici_expert_parallelism": 2},
    "pipeline and tensor": {"ici_pipeline_parallelism": 2, "ici_tensor_parallelism": 2, "num_vocab_tiling": 2},
    "circular pipeline": {"ici_pipeline_parallelism": 2, "num_pipeline_repeats": 2, "ici_fsdp_parallelism": 2},
    "unrolled": {"ici_context_parallelism": 2, "ici_tensor_sequence_parallelism": 2, "scan_layers": False},
    "accumulation": {"ici_data_parallelism": 4, "gradient_accumulation_steps": 2},
}


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.on_request("each mesh compiles a step", except_for=["pipeline and tensor"])
@pytest.mark.parametrize("mesh", MESHES)
def test_no_mesh_changes_them(mesh, on_one_device, four_devices):
    record = four_devices(one_step, MESHES[mesh], 4)[0]
    assert of_health(record) == pytest.approx(on_one_device[1], rel=1e-4)


VALUE, OUT = "layers.attention.value.kernel", "layers.attention.out.kernel"
LARGE_INPUT = {(f"layers.attention.{name}.kernel", 2): 0 for name in ("query", "key")}
LARGE_INPUT |= {("layers.pre_attention_norm.scale", 2): 1e12}
FAULTS = {
    "the weight attention.out.kernel in layer 2, before": {(OUT, 2): np.nan, (VALUE, 3): np.inf},
    "the weight head, before": {("head", 5): np.nan},
    "the output of layer 2": LARGE_INPUT | {(VALUE, 2): 1e15, (OUT, 2): 1e15},
    "the logits or a term of the loss": {("head", ...): 1e15, ("final_norm.scale", ...): 1e15},
    # With values of 0, the large factors before and after them meet only in the backward pass.
    "the gradient of attention.value.kernel in layer 2": LARGE_INPUT | {(VALUE, 2): 0, (OUT, 2): 1e15},
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_step_that_is_not_finite_names_its_first_tensor(fault):
    with pytest.raises(Diverged, match=f"at step 0. The first to go wrong is {fault}"):
        one_step({}, 1, FAULTS[fault])


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["documents", "tokens"])  # Sources share sequences in the first.
def test_each_source_logs_its_own_loss(unit, tmp_path):
    """Each source repeats one document, whose loss a model that learns nothing has in every step."""
    texts = {"web": "the cat sat", "code": "x = [1]"}
    paths = {name: write_documents(tmp_path / name, [text] * 99) for name, text in texts.items()}
    listed = {name: {"path": str(path), "weight": 1} for name, path in paths.items()}
    (tmp_path / "mixture.json").write_text(json.dumps(listed))
    settings = MIXTURE | {"grain_train_files": "", "grain_train_mixture_config_path": tmp_path / "mixture.json"}
    settings |= {"mixture_unit": unit, "learning_rate": 1e-12, "steps": 2, "enable_checkpointing": False}
    rows = train(tmp_path, **settings)

    config = tiny_config(**settings)
    params = Program(config, jax.devices()[:1]).initial_params()
    for name, text in texts.items():
        wanted = decoder.token_losses(config, params, np.array([256, *text.encode(), 257])).mean()
        assert column(rows, f"data/{name}/loss") == pytest.approx([wanted] * 2, rel=1e-5)


@pytest.mark.slow
def test_the_key_adds_only_the_layers_metrics_and_a_lone_source_has_the_runs_loss(tmp_path):
    settings = text_settings(tmp_path) | {"steps": 3, "enable_checkpointing": False}
    off, on = (maths(train(tmp_path / str(key), **settings, record_internal_nn_metrics=key)) for key in (0, 1))
    assert off == [{name: value for name, value in row.items() if not name.startswith("layers/")} for row in on]
    assert len(on[0]) - len(off[0]) == 2 * 4
    assert column(off, f"data/{settings['grain_train_files']}/loss") == column(off, "learning/ce_loss")


def test_a_gpus_two_sums_in_one_are_numpys(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *arrays, cuda, default: cuda(*arrays))
    arrays = np.random.default_rng(0).random((2, 3, 4, 5), "f4")
    np.testing.assert_allclose(health._both_summed("layers.w", *arrays), arrays.sum((2, 3)), rtol=1e-6)


def test_sources_beyond_the_table_are_read_and_only_their_loss_is_left_out(tmp_path, monkeypatch, capsys):
    sums = by_source(np.array([[1.0, 2, 4, 8]]), np.ones((1, 4)), np.array([[0, 4095, 4096, 4160]]))
    assert source_losses(range(5000), {"tokens": 4, "sources": sums.tolist()}) == {
        "data/0/loss": 1,
        "data/4095/loss": 2,
    }

    monkeypatch.setattr(data_source, "MOST_SOURCES", 1)
    files = ";".join(f"{write_documents(tmp_path / name, [name] * 9)},1" for name in "ab")
    assert len(Loader(tiny_config(**MIXTURE | {"grain_train_files": files}), "train", ROWS).sources) == 2
    assert "only the first 1 of the mixture's 2 sources log" in capsys.readouterr().err
