"""OLMo's token files: bare little-endian arrays of ids, cut into rows that ignore documents and never span files."""

import bisect
import hashlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maxtext.configs.schema import Data
from maxtext.errors import InputError, accessing

SAMPLES, SAMPLE_TOKENS = 16, 2**16  # What is read of each file at the start. Every row is checked again when used.


class TokenFiles:
    def __init__(self, paths: Sequence[Path], dtype: str, config: Data) -> None:
        self.paths, self.length, self.vocab_size = paths, config.max_target_length, config.vocab_size
        self.dtype = np.dtype(np.min_scalar_type(self.vocab_size - 1) if dtype == "auto" else dtype).newbyteorder("<")
        self.run = (config.olmo_max_target_sequence_length or self.length) // self.length  # Rows that stay together.
        digest, self.counts = hashlib.sha256(), []
        for path in paths:
            count, sample = self._inspect(path)
            digest.update(str(count).encode() + sample.tobytes())
            self.counts.append(count)
        self.starts = [0, *itertools.accumulate(count // (self.length * self.run) * self.run for count in self.counts)]
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> np.ndarray:
        file = bisect.bisect_right(self.starts, index) - 1
        row = self.read(self.paths[file], (index - self.starts[file]) * self.length, self.length)
        if len(row) < self.length:
            raise InputError(f"{self.paths[file]} has become shorter since the run began. Restore it.")
        return row

    def _inspect(self, path: Path) -> tuple[int, np.ndarray]:
        """The number of tokens, and all of a small file or evenly spaced parts of a large one."""
        with accessing(path), path.open("rb") as file:
            size, start = path.stat().st_size, file.read(4096)
        if start.startswith(b"\x93NUMPY"):
            raise InputError(f"{path} has a NumPy header, and token files have none. Write it with array.tofile().")
        if (
            self.dtype.itemsize > 1
            and len(start) >= 256
            and re.fullmatch(rb"[\t\n\r -~\x80-\xf4]*", start)
            and b" " in start
        ):
            raise InputError(f"{path} holds text, and not token ids. For text, set dataset_type=grain.")
        count, odd_bytes = divmod(size, self.dtype.itemsize)
        if odd_bytes:
            raise InputError(f"{path} has {size} bytes, not a whole number of {self.dtype}. Check olmo_token_dtype.")
        starts = range(0, count, max(count // SAMPLES, SAMPLE_TOKENS))
        sample = np.concatenate([np.zeros(0, "<i4"), *(self.read(path, start, SAMPLE_TOKENS) for start in starts)])
        head = sample[:SAMPLE_TOKENS]
        if len(head) >= 16 and head.any() and not head[1::2].any():
            raise InputError(f"{path} read as {self.dtype} has 0 for every second id. Set a wider olmo_token_dtype.")
        return count, sample

    def read(self, path: Path, start: int, count: int) -> np.ndarray:
        with accessing(path):
            tokens = np.fromfile(path, self.dtype, count, offset=start * self.dtype.itemsize)
        if len(tokens) and int(tokens.max()) >= self.vocab_size:
            raise InputError(
                f"{path} read as {self.dtype} has the id {tokens.max()} at token {start + tokens.argmax()}, beyond "
                f"vocab_size={self.vocab_size}. Raise vocab_size, or correct olmo_token_dtype."
            )
        return tokens.astype("<i4")
