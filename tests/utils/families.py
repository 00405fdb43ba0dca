"""The reference runs of transformers' model families, in goldens/families."""

import json

import jax
import numpy as np
from safetensors.numpy import load_file

from maxtext import export
from maxtext.configs.pyconfig import initialize
from maxtext.evaluation.generation import Decoder
from maxtext.evaluation.likelihood import Likelihoods
from maxtext.evaluation.requests import Request
from maxtext.models.weights import bind
from maxtext.trainers.pre_train.start import load_params
from tests.utils.test_helpers import GOLDENS, column, program, train

FOLDER = GOLDENS / "families"
FAMILIES = sorted(path.name for path in FOLDER.iterdir())


def settings(case):
    source = [f"model_name={case / 'hf'}", f"load_parameters_path={case / 'hf'}", "enable_tensorboard=false"]
    return [*expected(case)["settings"], *source, f"olmo_train_files={case / 'tokens.npy'}"]


def expected(case):
    return json.loads((case / "expected.json").read_text())


def tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def check_replay(case, folder, **more):
    """The losses, the gradients' norms, and how far each exported tensor has moved."""
    rows, wanted = train(folder, *settings(case), **more), expected(case)
    for name, tolerance in (("learning/loss", 2e-5), ("learning/raw_grad_norm", 5e-4)):
        np.testing.assert_allclose(column(rows, name), column(wanted["steps"], name), rtol=tolerance, err_msg=name)
    export.main([None, folder / "run", folder / "hf"])
    before, after = tensors(case / "hf"), tensors(folder / "hf")
    assert after.keys() == before.keys()
    for name, distance in wanted["weight_change"].items():
        np.testing.assert_allclose(np.linalg.norm(after[name] - before[name]), distance, rtol=0.01, err_msg=name)


def check_prefixes(family, **more):
    """Continuations beside their shared context, and tokens that come one by one to a cache, against transformers."""
    case = FOLDER / family
    wanted, tokens = np.load(case / "logits.npy")[0], np.fromfile(case / "tokens.npy", "<u2").astype(np.int32)
    words = [f"model_name={case / 'hf'}", "dtype=float32", "matmul_precision=highest", "max_target_length=128"]
    built = program(initialize([None, *words], **{"per_device_batch_size": 1} | more))
    params, likelihoods = load_params(built, str(case / "hf")), Likelihoods(built)
    each = np.take_along_axis(np.asarray(jax.nn.log_softmax(wanted)), tokens[1:81, None], 1)[:, 0]
    asked = [(tokens[:41], tokens[90:99]), (tokens[:41], tokens[41:81]), (tokens[:1], tokens[1:4])]
    asked.append((tokens[:9], wanted[8:9].argmax(1).astype(np.int32)))
    found = likelihoods(params, likelihoods.pack([Request(*pair) for pair in asked], choices=True))
    np.testing.assert_allclose(found.totals[1:3], [each[40:].sum(), each[:3].sum()], rtol=1e-5)
    np.testing.assert_allclose(found.lasts[1:3], each[[79, 2]], rtol=1e-4)
    assert found.greedy.tolist() == [False, False, False, True]

    decoder, seen = Decoder(built, params, wanted.shape[1]), []

    def forced(sampling, params, hidden, last, seeds, counts):
        model = bind(built.model, params)
        logits = model.logits(np.asarray(hidden)[np.arange(len(last)), last])
        seen.extend((count, row) for count, row, at in zip(counts, np.asarray(logits), last, strict=True) if at >= 0)
        return tokens[counts], np.ones(len(counts), bool)

    decoder.pick = forced
    decoder([tokens[:70].tolist(), tokens[:3].tolist()], 10, None, lambda *_: False, [0, 0])
    assert sorted(count for count, _ in seen) == [*range(3, 13), 64, *range(70, 80)]
    np.testing.assert_allclose([row for _, row in seen], wanted[[count - 1 for count, _ in seen]], atol=2e-4)
