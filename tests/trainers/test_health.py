"""Each layer's metrics are NumPy's on any mesh."""

import jax
import numpy as np
import pytest

from maxtext.data.batch import assemble
from maxtext.metrics.report import Reporter, Timing
from maxtext.trainers.pre_train.program import Program
from tests.reference import decoder, experts
from tests.utils.test_helpers import tiny_config

LAYERS, ROWS = 4, 8
ROUTED = {"num_experts": 4, "num_experts_per_tok": 2, "base_num_decoder_layers": LAYERS, "max_segments_per_seq": 2}
ROUTED |= {"load_balance_loss_weight": 0, "fold_query_scale": False, "record_internal_nn_metrics": 1}
SGD = {"opt_type": "sgd", "lr_schedule_type": "constant", "warmup_steps": 0, "learning_rate": 0.5}
SGD |= {"gradient_clipping_threshold": 0}


def documents():
    random = np.random.default_rng(0)
    return [random.integers(264, size=size) for size in random.integers(2, 9, 2 * ROWS)]


def one_step(settings, devices):
    """Returns the record of a step, with the weights before and after it."""
    rows = ROWS / devices / settings.get("gradient_accumulation_steps", 1)
    config = tiny_config(**ROUTED | SGD | {"ici_fsdp_parallelism": 1, "per_device_batch_size": rows} | settings)
    built, random, texts = Program(config, jax.devices()[:devices]), np.random.default_rng(1), documents()
    old = {name: random.normal(name.endswith("scale"), 0.2, x.shape).astype("f4") for name, x in built.weights.items()}
    state = built.initial_state(jax.device_put(old, {name: x.sharding for name, x in built.weights.items()}))
    batch = built.place(assemble(list(zip(texts[::2], texts[1::2], strict=True)), ROWS, 32, packed=True))
    state, stats = built.compile(built.trace_train_step().lower())(state, batch)
    stats = jax.tree.map(lambda value: value.tolist(), jax.device_get(stats))
    record = Reporter(config, built.spec, built.layout, None).training(0, stats, Timing(1, 0))
    return record, old, jax.device_get(state.params)


def forward(params):
    """Returns the mean loss, the outputs [layer, token, emb], and how often each layer chose each expert."""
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
    return np.mean(losses), np.array(outputs), counts


def of_layer(params, layer):
    return np.concatenate([x[layer].ravel() for name, x in params.items() if name.startswith("layers.")])


def by_numpy(old, new):
    """Returns the layers' metrics. SGD moves against the gradient, so the slope of the loss that way is its norm."""
    old = {name: x.astype(np.float64) for name, x in old.items()}
    (_, outputs, counts), wanted = forward(old), {}
    for layer in range(LAYERS):
        update = np.linalg.norm(of_layer(new, layer) - of_layer(old, layer))
        moved = {name: x.copy() for name, x in old.items()}
        for name in (name for name in old if name.startswith("layers.")):
            moved[name][layer] += 1e-7 * (new[name][layer] - old[name][layer]) / update
        own = {
            "grad_norm": (forward(old)[0] - forward(moved)[0]) / 1e-7,
            "update_norm": update,
            "weight_norm": np.linalg.norm(of_layer(new, layer)),
            "activation_rms": np.sqrt(np.mean(outputs[layer] ** 2)),
            "expert_load_max": counts[layer].max() / counts[layer].mean(),
            "expert_load_min": counts[layer].min() / counts[layer].mean(),
        }
        wanted |= {f"layers/{layer:02}/{name}": value for name, value in own.items()}
    return wanted


def of_layers(record):
    return {name: value for name, value in record.items() if name.startswith("layers/")}


@pytest.fixture(scope="module")
def on_one_device():
    record, old, new = one_step({"scan_layers": True}, 1)
    return record, by_numpy(old, new)


def test_the_layers_metrics_are_numpys(on_one_device):
    record, wanted = on_one_device
    assert of_layers(record) == pytest.approx(wanted, rel=1e-4)


MESHES = {
    "fsdp and experts": {"ici_fsdp_parallelism": 2, "ici_expert_parallelism": 2, "scan_layers": True},
    "pipeline and tensor": {"ici_pipeline_parallelism": 2, "ici_tensor_parallelism": 2, "scan_layers": True},
    "circular pipeline": {"ici_pipeline_parallelism": 2, "num_pipeline_repeats": 2, "ici_fsdp_parallelism": 2},
    "unrolled": {"ici_context_parallelism": 2, "ici_tensor_sequence_parallelism": 2, "scan_layers": False},
    "accumulation": {"ici_data_parallelism": 4, "gradient_accumulation_steps": 2, "scan_layers": True},
}


@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.on_request("each mesh compiles a step", except_for=["pipeline and tensor"])
@pytest.mark.parametrize("mesh", MESHES)
def test_no_mesh_changes_them(mesh, on_one_device, four_devices):
    record = four_devices(one_step, MESHES[mesh], 4)[0]
    assert of_layers(record) == pytest.approx(on_one_device[1], rel=1e-4)
