"""Token files with bursts of junk batches, for the tests of rewind_on_spikes."""

import json

import numpy as np

from tests.utils.test_helpers import wherever

SEQUENCES, LENGTH = 4, 32  # Of a batch of the tiny model.


def batches(count=80, junk=(), seed=0):
    """Returns [batch, token]. Good batches count through 16 ids with some noise, and junk has other, random ids."""
    random, shape = np.random.default_rng(seed), (count, SEQUENCES * LENGTH)
    tokens = np.cumsum(random.choice([1, 2], shape, p=[0.9, 0.1]), axis=1) % 16
    tokens[list(junk)] = random.integers(16, 250, shape)[list(junk)]
    return tokens


def token_settings(file, tokens, **more):
    """Writes the batches, and returns the settings of a run that reads them in order."""
    np.asarray(tokens, "<u2").tofile(file)
    settings = {"dataset_type": "olmo_grain", "olmo_train_files": file, "enable_data_shuffling": False}
    return settings | {"base_num_decoder_layers": 1, "steps": 30, "checkpoint_period": 8} | more


def results(rows):
    """Returns what training has computed, without the count of epochs, which depends on the size of the file."""
    return [{name: value for name, value in row.items() if name != "data/epochs"} for row in wherever(rows)]


def rewinds_of(folder):
    """Returns the skip_batches in a run's record, and the step and the number of batches of each rewind."""
    record = json.loads((folder / "run" / "rewinds.json").read_text())
    return record["skip_batches"], [(each["step"], each["batches"]) for each in record["rewinds"]]
