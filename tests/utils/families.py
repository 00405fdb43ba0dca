"""The reference runs of transformers' model families, in goldens/families."""

import json

import numpy as np
from safetensors.numpy import load_file

from maxtext import export
from tests.utils.test_helpers import GOLDENS, column, train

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
