"""Continues the runs that end_to_end/maxtext_checkpoints.py has MaxText begin."""

import json
from pathlib import Path
from unittest import mock

import numpy as np

from maxtext.models.transformer import Transformer
from tests.utils.test_helpers import arguments, column, train


def read_case(run):
    return json.loads((Path(run) / "case.json").read_text())


def one_batch(folder, rows):
    """Settings that repeat these rows. Each is MaxText's inputs and its last target, so it is one token longer."""
    Path(folder).mkdir(exist_ok=True)
    np.asarray(rows, "<u2").tofile(Path(folder) / "tokens.npy")
    return {
        "dataset_type": "olmo_grain",
        "olmo_train_files": Path(folder) / "tokens.npy",
        "olmo_token_dtype": "uint16",
        "olmo_apply_ngram_filter": False,
        "max_target_length": len(rows[0]),
        "num_epoch": 10,
    }


def rounding_as_maxtext():
    """MaxText rounds a tied output matrix to bfloat16, even under dtype=float32. That moves a loss by up to 1e-3."""

    def output_matrix(model):
        return model.embedding[...].astype("bfloat16").astype("float32") if model.spec.tied else model.head[...]

    return mock.patch.object(Transformer, "output_matrix", property(output_matrix))


def losses(run, folder, **settings):
    case = read_case(run)
    words = arguments(**case["settings"] | one_batch(folder, case["tokens"]) | {"restart_data": True} | settings)
    with rounding_as_maxtext():
        return column(train(folder, *words), "learning/loss")
