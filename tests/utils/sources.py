"""Sources whose documents can be told apart in a batch, and ways to read them back."""

import hashlib
import itertools
import json

import numpy as np

from maxtext.data.loader import Loader
from tests.utils.test_helpers import tiny_config, write_documents

TEXT = {"dataset_type": "grain", "grain_file_type": "jsonl", "tokenizer_type": "bytes"}
BOS, EOS = 256, 257


def lettered(folder, letter, lengths):
    """A file whose documents hold only one letter, so that a token's id says its source."""
    return write_documents(folder / letter, [letter * int(length) for length in lengths])


def numbered(path, numbers, width=0):
    return write_documents(path, [str(number).ljust(width) for number in numbers])


def mixture(folder, **sources):
    (folder / "mixture.json").write_text(json.dumps(sources, default=str))
    return {"grain_train_mixture_config_path": folder / "mixture.json"}


def is_held_out(text, fraction):
    """The rule that docs/data.md gives for eval_fraction."""
    return int(hashlib.sha256("".join(text.split()).encode()).hexdigest()[:16], 16) < fraction * 2**64


def loader(size, **settings):
    return Loader(tiny_config(**TEXT | settings), "train", size)


def read(data, count=None, cursor=None, **options):
    """Batches with their cursors, as a checkpoint would give those back."""
    found = itertools.islice(data.batches(cursor or {}, **options), count)
    return [(batch, json.loads(json.dumps(after))) for batch, after in found]


def inputs(batches):
    return [batch.inputs.tolist() for batch, _ in batches]


def texts(batches):
    """Of documents that fit in a row, in the order of the batches."""
    ids = np.concatenate([batch.inputs[batch.padding_mask] for batch, _ in batches])
    return bytes(np.where(ids == BOS, 0, ids).tolist()).decode().split("\0")[1:]
