"""Distillation: its loss against PyTorch and NumPy, its layouts, its resumes, its plans and its refusals."""

import json
import re
import shutil
import tarfile

import jax
import numpy as np
import pytest

from maxtext import eval as evaluate
from maxtext import export, plan
from maxtext.checkpoint.frozen import check_model_name, frozen_sources
from maxtext.data.batch import assemble
from maxtext.errors import InputError
from maxtext.kernels.distillation import Head, distillation
from maxtext.trainers.pre_train.program import Program
from tests.reference import decoder
from tests.utils import families, maxtext_cases
from tests.utils.test_helpers import (
    GOLDENS,
    TINY,
    arguments,
    column,
    maths,
    program,
    text_settings,
    tiny_config,
    train,
)

ALPHA, TEMPERATURE, ROWS = 0.7, 1.5, 8
QWEN2 = families.FOLDER / "qwen2/hf"
# It has another width, depth, padding, cap and head than the student, and layers that two stages cannot share evenly.
TEACHER = {"model_name": "default", "base_emb_dim": 48, "base_mlp_dim": 32, "base_num_decoder_layers": 3}
TEACHER |= {"base_num_query_heads": 4, "base_num_kv_heads": 4, "head_dim": 8, "vocab_size": 272}
TEACHER |= {"final_logits_soft_cap": 2.0, "logits_via_embedding": True}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2}


def described(**more):
    """Settings for a teacher whose weights are never read."""
    return {"distill_teacher_path": "unread", "teacher_overrides": json.dumps(TEACHER | more)}


def losses(ours, theirs, targets, temperature):
    """Each token's cross-entropy and KL divergence, from both models' logits."""
    theirs = theirs[..., : ours.shape[-1]]
    soft, taught = decoder.softmax(ours / temperature), decoder.softmax(theirs / temperature)
    entropy = -np.log(np.take_along_axis(decoder.softmax(ours), targets[..., None], -1))[..., 0]
    return entropy, (taught * np.log(taught / soft[..., : theirs.shape[-1]])).sum(-1)


def test_a_run_replays_pytorchs_and_its_student_needs_no_teacher(tmp_path):
    wanted, case = json.loads((GOLDENS / "distillation.json").read_text()), families.FOLDER / "smollm3"
    teacher = shutil.copytree(QWEN2, tmp_path / "teacher")
    settings = [*families.settings(case), *wanted["settings"], f"distill_teacher_path={teacher}"]
    rows = train(tmp_path, *settings)
    for name, tolerance in (("loss", 2e-5), ("lm_loss", 2e-5), ("raw_grad_norm", 5e-4)):
        name = f"learning/{name}"
        np.testing.assert_allclose(column(rows, name), column(wanted["steps"], name), rtol=tolerance, err_msg=name)

    shutil.rmtree(teacher)
    export.main([None, tmp_path / "run", tmp_path / "hf"])
    assert families.tensors(tmp_path / "hf").keys() == families.tensors(case / "hf").keys()


@pytest.mark.parametrize(("teacher_ids", "temperature", "cap"), [(9, 2.0, None), (14, 0.7, 3.0)])
def test_the_tiled_loss_and_its_gradient_match_numpy(teacher_ids, temperature, cap):
    draws, z_weight = np.random.default_rng(0), 0.05
    hidden, table, teacher_hidden, teacher_table = (
        draws.normal(size=shape) for shape in ((2, 5, 4), (11, 4), (2, 5, 6), (teacher_ids, 6))
    )
    targets, weights = draws.integers(0, 11, (2, 5)), draws.integers(0, 3, (2, 5)) / 2
    target = program(tiny_config(num_vocab_tiling=4)).target

    def expected(hidden, table):
        ours, theirs = decoder.capped(hidden @ table.T, cap), decoder.capped(teacher_hidden @ teacher_table.T, 4.0)
        entropy, divergence = losses(ours, theirs, targets, temperature)
        z = np.log(np.exp(ours).sum(-1)) ** 2
        return (weights * ((1 - ALPHA) * (entropy + z_weight * z) + ALPHA * temperature**2 * divergence)).sum()

    def objective(hidden, table):
        heads = Head(hidden, table, cap), Head(teacher_hidden.astype("f"), teacher_table.astype("f"), 4.0)
        return 3 * distillation(*heads, targets, weights.astype("f"), ALPHA, temperature, z_weight, target).objective

    value, (d_hidden, d_table) = jax.jit(jax.value_and_grad(objective, (0, 1)))(hidden, table)
    assert value == pytest.approx(3 * expected(hidden, table), rel=1e-5)
    one, other = 1e-6 * draws.normal(size=hidden.shape), 1e-6 * draws.normal(size=table.shape)
    change = (expected(hidden + one, table + other) - expected(hidden - one, table - other)) / 2
    assert np.vdot(d_hidden, one) + np.vdot(d_table, other) == pytest.approx(3 * change, rel=1e-4)


def one_step(settings, devices):
    """Returns a step's sums on packed and masked sequences, the weights' changes, NumPy's sums, and the program."""
    sizes = {"ici_fsdp_parallelism": 1, "dcn_data_parallelism": 1, "global_batch_size": ROWS}
    sizes |= {"per_device_batch_size": ROWS / devices / settings.pop("micro_batches", 1), "num_vocab_tiling": 4}
    sgd = {"opt_type": "sgd", "learning_rate": 1, "lr_schedule_type": "constant", "warmup_steps": 0}
    objective = {"distill_alpha": ALPHA, "distill_temperature": TEMPERATURE, "max_segments_per_seq": 3}
    built = Program(tiny_config(**described() | sizes | sgd | objective | settings), jax.devices()[:devices])
    teacher, draws = built.frozen_models["teacher"], np.random.default_rng(0)
    rows = [[draws.integers(0, 264, size) for size in draws.integers(2, 12, 3)] for _ in range(ROWS)]
    batch = assemble(rows, ROWS, built.config.max_target_length, packed=True)
    batch = batch._replace(loss_mask=batch.loss_mask & (batch.targets % 3 > 0))
    params, frozen = (
        {name: draws.normal(size=x.shape).astype("f") * 0.2 + name.endswith("scale") for name, x in shapes.items()}
        for shapes in (built.weights, teacher.shapes)
    )

    def placed(arrays, shapes):
        return jax.device_put(arrays, {name: shape.sharding for name, shape in shapes.items()})

    step = built.compile(built.trace_train_step().lower())
    state = built.initial_state(placed(params, built.weights))
    state, stats = step(state, built.place(batch), frozen={"teacher": placed(frozen, teacher.shapes)})
    after = jax.device_get(state.inner_state.params if built.config.enable_diloco else state.params)

    expected, are_dense = np.zeros(2), not (built.spec.moe or teacher.program.spec.moe)  # NumPy's model has no experts.
    for tokens in (document for row in rows for document in row if are_dense):
        models = (built.config, params), (teacher.program.config, frozen)
        each = losses(*(decoder.logits(*model, tokens[:-1]) for model in models), tokens[1:], TEMPERATURE)
        expected += np.dot(each, tokens[1:] % 3 > 0)
    found = [float(stats[name]) for name in ("cross_entropy", "divergence")]
    return found, {name: after[name] - params[name] for name in params}, expected, step.as_text()


def largest_logits(text, *vocabularies):
    """Returns the most tokens that any array of a compiled program has beside a dimension of a vocabulary's size."""
    shapes = {tuple(map(int, dims.split(","))) for dims in re.findall(r"f32\[([\d,]+)\]", text)}
    return max(np.prod(shape) // size for shape in shapes for size in vocabularies if size in shape)


@pytest.fixture(scope="module")
def on_one_device():
    known = {}

    def of(model):
        key = json.dumps(model)
        return known.get(key) or known.setdefault(key, one_step(model | {"rows_per_pass": ROWS}, 1))

    return of


@pytest.mark.slow
def test_a_packed_and_masked_step_matches_numpy_and_holds_one_tile_of_logits(on_one_device):
    found, _, expected, text = on_one_device({})
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert largest_logits(text, 264, 272) == ROWS * 32 // 4


LAYOUTS = {
    "data-fsdp-tensor": ({}, {"data": 2, "fsdp": 2, "tensor": 2}, {"micro_batches": 2}),
    "pipeline-context-expert": (described(**EXPERTS), {"pipeline": 2, "context": 2, "expert": 2}, {}),
    "transpose-sequence-expert": (EXPERTS, {"fsdp_transpose": 2, "tensor_sequence": 2, "expert": 2}, {}),
    "data-pipeline": ({}, {"data": 2, "pipeline": 2}, {"micro_batches": 2, "scan_layers": True}),
}


@pytest.mark.slow
@pytest.mark.on_request("each compiles for several devices", except_for=["data-fsdp-tensor"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_no_layout_changes_the_losses_or_the_update(name, on_one_device, eight_devices):
    model, axes, more = LAYOUTS[name]
    mesh = {f"ici_{axis}_parallelism": size for axis, size in axes.items()}
    found, changes, *_ = eight_devices(one_step, model | mesh | more, 2 ** len(axes))
    sums, expected, *_ = on_one_device(model)
    np.testing.assert_allclose(found, sums, rtol=1e-5)
    for weight, change in expected.items():
        np.testing.assert_allclose(changes[weight], change, atol=2e-7 + 1e-4 * abs(change).max(), err_msg=weight)


@pytest.mark.slow
def test_a_vocabulary_that_is_sharded_is_still_tiled(eight_devices):
    found, _, expected, text = eight_devices(one_step, {"ici_tensor_parallelism": 2, "rows_per_pass": ROWS}, 2)
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    assert largest_logits(text, 132, 136, 264, 272) == ROWS * 32 // 4


@pytest.mark.slow
@pytest.mark.on_request("it compiles for several devices")
def test_dilocos_replicas_share_one_teacher(on_one_device, eight_devices):
    replicas = {"enable_diloco": True, "ici_diloco_parallelism": 2, "ici_fsdp_parallelism": 2}
    unclipped = {"gradient_clipping_threshold": 0}
    found, changes, _, _ = eight_devices(one_step, replicas | unclipped, 4)
    sums, expected, *_ = on_one_device(unclipped)
    # Each replica divides by its own number of targets, and so their mean is only near the whole batch's.
    assert found[1] / found[0] == pytest.approx(sums[1] / sums[0], rel=0.01)
    ours, theirs = changes["head"].mean(0).ravel(), expected["head"].ravel()
    assert np.corrcoef(ours, theirs)[0, 1] > 0.98


@pytest.mark.slow
def test_a_resume_keeps_its_teacher_or_is_refused(tmp_path, capsys):
    data = text_settings(tmp_path) | {"base_num_decoder_layers": 1, "num_epoch": 9, "attention": "dot_product"}
    teaching = data | {"learning_rate_schedule_steps": 9, "vocab_size": 272, "save_checkpoint_on_start": False}
    train(tmp_path / "teacher", **teaching, steps=2)
    teacher = tmp_path / "teacher/run"
    settings = data | {"distill_teacher_path": teacher, "learning_rate_schedule_steps": 4, "init_weights_seed": 1}
    whole = train(tmp_path / "whole", **settings, steps=4)
    train(tmp_path / "parts", **settings, steps=2)
    train(tmp_path / "teacher", **teaching, steps=4)
    assert maths(train(tmp_path / "parts", **settings, steps=4)) == maths(whole)

    shutil.rmtree(teacher / "checkpoints/1")
    with pytest.raises(InputError, match=r"checkpoints/3 has other weights.*were at .*checkpoints/1\. Restore"):
        train(tmp_path / "parts", **settings, steps=6)
    tokenizer = {"tokenizer_type": "huggingface", "tokenizer_path": word_tokenizer(tmp_path / "words")}
    with pytest.raises(InputError, match="was trained with another tokenizer than this job's"):
        train(tmp_path / "other", **settings | tokenizer)

    shutil.rmtree(teacher)
    scored = {"load_parameters_path": tmp_path / "parts/run", "eval_sets": f"own={data['grain_train_files']}"}
    evaluate.main([None, *arguments(**TINY | settings | scored, report_file=tmp_path / "eval.json")])
    assert json.loads((tmp_path / "eval.json").read_text())["eval/own/loss"] < np.log(264)


@pytest.mark.slow
def test_a_checkpoint_of_maxtexts_teaches_its_own_copy_nothing(tmp_path):
    with tarfile.open(GOLDENS / "maxtext.tar.xz") as archive:
        archive.extractall(tmp_path / "theirs", filter="data")
    run = next(path.parent for path in sorted((tmp_path / "theirs").rglob("case.json")) if "llama" in str(path))
    case = maxtext_cases.read_case(run)
    settings = case["settings"] | maxtext_cases.one_batch(tmp_path, case["tokens"]) | {"steps": 1}
    rows = train(tmp_path, *arguments(**settings), load_parameters_path=run, distill_teacher_path=run)
    assert column(rows, "learning/distill_loss") == pytest.approx([0], abs=1e-6)


def word_tokenizer(folder, words=("the", "cat", "sat")):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(["<unk>", "</s>", *words])}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["</s>"])
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_a_published_teacher_with_another_tokenizer_is_refused(tmp_path):
    teacher = word_tokenizer(shutil.copytree(QWEN2, tmp_path / "teacher"))
    ours = {"tokenizer_type": "huggingface", "tokenizer_path": word_tokenizer(tmp_path / "ours", ("cat", "the", "sat"))}
    with pytest.raises(InputError, match=r"distill_teacher_path=.*teacher was trained with another tokenizer"):
        train(tmp_path, **text_settings(tmp_path) | ours, vocab_size=128, distill_teacher_path=teacher)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"distill_teacher_path": "nowhere"}, "distill_teacher_path=nowhere holds no checkpoint"),
        ({"distill_teacher_path": QWEN2, "vocab_size": 32000}, "has 128 ids, and this model has vocab_size=32000"),
        ({"distill_teacher_path": QWEN2}, "has 128 ids, and this job has 25"),
        ({"distill_teacher_path": QWEN2, "dataset_type": "synthetic"}, "has 128 ids, and .* vocab_size=264"),
        ({"distill_teacher_path": QWEN2, "teacher_overrides": "{vocab_size: 320}"}, "has 320 ids, .* vocab_size=264"),
        (described() | {"distill_teacher_path": QWEN2}, "is not the model that teacher_overrides names, as it has"),
        (described(learning_rate=1), "teacher_overrides takes model_name and the keys of a model"),
        (described() | {"distill_beta": 1}, "distill_beta=1 .*not supported with distill_teacher_path"),
        (described() | {"distill_alpha": 2}, "distill_alpha=2"),
    ],
)
def test_bad_settings_are_refused(settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, **text_settings(tmp_path) | settings)


def test_a_model_name_that_is_the_teachers_own_is_accepted():
    config = tiny_config(distill_teacher_path=QWEN2, teacher_overrides=f"{{model_name: {QWEN2}}}", vocab_size=128)
    (source,) = frozen_sources(config)
    check_model_name(config, source)
    assert source.config.emb_dim == json.loads((QWEN2 / "config.json").read_text())["hidden_size"]


def test_plan_counts_the_teachers_weights_and_its_forward_pass(tmp_path):
    def planned(**settings):
        job = {"model_name": "llama3.1-8b", "compile_topology": "h100-8", "max_target_length": 2048}
        job |= {"per_device_batch_size": 2, "remat_policy": "full", "report_file": tmp_path / "plan.json"}
        plan.main([None, *arguments(**job | settings)])
        return json.loads((tmp_path / "plan.json").read_text())

    alone, taught = planned(), planned(distill_teacher_path="unread", teacher_overrides="{model_name: llama3.1-8b}")
    parameters, embedding = 8_030_261_248, 128_256 * 4096
    assert taught["frozen_parameters"] == parameters
    assert taught["memory"]["weights_gb"] - alone["memory"]["weights_gb"] == pytest.approx(2 * parameters / 8e9)
    assert taught["memory"]["optimizer_gb"] == alone["memory"]["optimizer_gb"]
    assert taught["days_by_cause"]["checkpoints"] == alone["days_by_cause"]["checkpoints"] > 0  # It is not saved.
    flops = [each["mfu"] * 989e12 / each["tokens_per_second_per_chip"] for each in (alone, taught)]
    assert flops[1] - flops[0] == pytest.approx(2 * (parameters - embedding) + 32 * 2 * 2048 * 4096, rel=0.002)
    assert taught["seconds"]["frozen models"] > (flops[1] - flops[0]) * 2 * 2048 / 989e12

    with pytest.raises(InputError, match=r"For the model of distill_teacher_path=unread: ici_tensor_parallelism=8"):
        planned(**described(vocab_size=128256), ici_tensor_parallelism=8)
