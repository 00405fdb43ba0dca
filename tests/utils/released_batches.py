"""Jobs whose batches the first release has recorded, in tests/goldens/released_batches.json.

PYTHONPATH=RELEASE/src python tests/utils/released_batches.py > tests/goldens/released_batches.json
"""

import itertools
import json
import tempfile
import zlib
from pathlib import Path

import numpy as np

from maxtext.configs.pyconfig import initialize
from maxtext.data.loader import Loader

SAVED = 5  # The batches before the cursor.
# Each has its files, the rows of a batch, the batches to read, and other settings.
JOBS = {
    "several windows": ("{0}/large", 256, 30, "max_target_length=96"),
    "a mixture": ("{0}/small,1;{0}/other,3", 16, 40, "max_target_length=64 num_epoch=9"),
    "streams": ("{0}/large,5;{0}/small,1", 8, 20, "max_target_length=64 num_epoch=2 document_streams=4"),
    "long rows": ("{0}/large", 4, 40, "max_target_length=16384 num_epoch=2"),
}


def write_files(folder):
    random = np.random.RandomState(0)
    for name, count in {"large": 18000, "small": 40, "other": 300}.items():
        texts = (f"{number} " + "abc" * size for number, size in enumerate(random.randint(40, size=count)))
        Path(folder, name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def settings(name, folder):
    files, _, _, more = JOBS[name]
    text = ["dataset_type=grain", "grain_file_type=jsonl", "tokenizer_type=bytes", f"data_cache_dir={folder}/cache"]
    return [None, *text, f"grain_train_files={files.format(folder)}", *more.split()]


def checksums(batches):
    return [zlib.crc32(batch.inputs.tobytes() + batch.segments.tobytes()) for batch, _ in batches]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_files(folder)
        found = {}
        for name, (_, size, count, _) in JOBS.items():
            loader = Loader(initialize(settings(name, folder)), "train", size)
            batches = list(itertools.islice(loader.batches({}), count))
            found[name] = {
                "data": loader.identity,
                "cursor": batches[SAVED - 1][1],
                "later": checksums(batches[SAVED:]),
            }
    print(json.dumps(found))
