"""Reads token files, which are arrays of ids: bare, or with NumPy's or llm.c's header."""

import bisect
import hashlib
import io
import itertools
import math
import re
import struct
import tokenize
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxtext.configs.schema import Data
from maxtext.data.readers.files import Ranges, Unchanged, fetched, is_compressed
from maxtext.errors import InputError, brief
from maxtext.storage import access

SAMPLES, SAMPLE_TOKENS = 16, 2**16  # What is read of each file at the start. Each sequence is checked again.
# The shards of llm.c and modded-nanogpt start with 256 int32: a magic number, a version and the number of tokens.
SHARD_TYPES, SHARD_HEADER = {(20240520, 1): "<u2", (20240801, 7): "<u4"}, 1024


class _File(NamedTuple):
    ranges: Ranges
    unchanged: Unchanged
    dtype: np.dtype
    offset: int  # The bytes of its header.
    tokens: int


class TokenFiles:
    """A list of token files, cut into sequences that never span files."""

    kinds = "iu"  # The kinds of NumPy types that a header may name.

    def __init__(self, paths: Sequence[Path], dtype: str, config: Data) -> None:
        self.paths, self.length, self.vocab_size = paths, config.max_target_length, config.vocab_size
        self.stated, self.remote = dtype != "auto", any(map(access.is_remote, paths))
        self.dtype = np.dtype(dtype if self.stated else np.min_scalar_type(self.vocab_size - 1)).newbyteorder("<")
        self.run = (config.olmo_max_target_sequence_length or self.length) // self.length  # Neighbours in a shuffle.
        self.files = list(fetched(self._open, paths, self.remote))
        self.counts, digest = [file.tokens for file in self.files], hashlib.sha256()
        self.checksums = []
        for count, sample in zip(self.counts, fetched(self._sample, self.files, self.remote), strict=True):
            digest.update(content := str(count).encode() + sample.tobytes())
            self.checksums.append(zlib.crc32(content))
        self.starts = [0, *itertools.accumulate(count // (self.length * self.run) * self.run for count in self.counts)]
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> np.ndarray:
        file = bisect.bisect_right(self.starts, index) - 1
        return self._read(self.files[file], (index - self.starts[file]) * self.length, self.length)

    def too_short(self) -> list[Path]:
        """Returns the files that have too few tokens to give a sequence."""
        return [file.ranges.path for file in self.files if file.tokens < self.length * self.run]

    def read(self, path: Path, start: int, count: int) -> np.ndarray:
        return self._read(self.files[self.paths.index(path)], start, count)

    def _open(self, path: Path) -> _File:
        ranges, unchanged = Ranges(path), Unchanged(path)
        size = unchanged.stamp[0]
        start = ranges.read(0, min(size, 4096))
        if start.startswith(b"\x93NUMPY"):
            return self._with_header(ranges, unchanged, io.BytesIO(start))
        if len(start) >= SHARD_HEADER and (header := struct.unpack_from("<3i", start))[0] in dict(SHARD_TYPES.keys()):
            if header[:2] not in SHARD_TYPES:
                raise InputError(f"{path} is a shard of llm.c in version {header[1]}, which is not read.")
            return self._described(ranges, unchanged, np.dtype(SHARD_TYPES[header[:2]]), SHARD_HEADER, header[2])
        if is_compressed(path):
            raise InputError(f"{path} is compressed, and token files are read in place. Unpack it.")
        text = len(start) >= 256 and re.fullmatch(rb"[\t\n\r -~\x80-\xf4]*", start) and b" " in start
        if text and self.dtype.itemsize > 1:
            raise InputError(f"{path} holds text, and not token ids. For text, set dataset_type=grain.")
        if size % self.dtype.itemsize:
            raise InputError(f"{path} has {size} bytes, not a whole number of {self.dtype}. Check olmo_token_dtype.")
        return _File(ranges, unchanged, self.dtype, 0, size // self.dtype.itemsize)

    def _with_header(self, ranges: Ranges, unchanged: Unchanged, start: io.BytesIO) -> _File:
        path, npy = ranges.path, np.lib.format
        try:
            first_version = npy.read_magic(start) == (1, 0)
            shape, by_column, dtype = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(start)
        except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
            raise InputError(f"{path} has a damaged NumPy header ({brief(error)}). Copy it again.") from error
        if dtype.kind not in self.kinds or by_column:
            layout = " by column" if by_column else ""
            raise InputError(f"{path} holds {dtype}{layout}. Save the ids as whole numbers, by row.")
        return self._described(ranges, unchanged, dtype, start.tell(), math.prod(shape))

    def _described(self, ranges: Ranges, unchanged: Unchanged, dtype: np.dtype, offset: int, tokens: int) -> _File:
        path, size = ranges.path, unchanged.stamp[0]
        if self.stated and dtype.itemsize != self.dtype.itemsize:
            raise InputError(f"{path} says in its header that it holds {dtype}. Remove olmo_token_dtype.")
        if size != (listed := offset + tokens * dtype.itemsize):
            raise InputError(f"{path} has {size} bytes, and its header lists {listed}. Copy it again.")
        return _File(ranges, unchanged, dtype, offset, tokens)

    def _sample(self, file: _File) -> np.ndarray:
        """Reads all of a small file, or evenly spaced parts of a large one."""
        starts = range(0, file.tokens, max(file.tokens // SAMPLES, SAMPLE_TOKENS))
        sample = np.concatenate([np.zeros(0, "<i4"), *(self._read(file, start, SAMPLE_TOKENS) for start in starts)])
        head = sample[:SAMPLE_TOKENS]
        if not file.offset and len(head) >= 16 and head.any() and not head[1::2].any():
            raise InputError(
                f"{file.ranges.path} read as {file.dtype} has 0 for every second id. Set a wider olmo_token_dtype."
            )
        return sample

    def _read(self, file: _File, start: int, count: int) -> np.ndarray:
        width = file.dtype.itemsize
        data = file.ranges.read(file.offset + start * width, min(count, file.tokens - start) * width)
        file.unchanged.check()
        tokens = np.frombuffer(data, file.dtype)
        unsigned = tokens if file.dtype.kind == "u" else tokens.astype(np.uint64)  # A negative id becomes a huge one.
        if len(tokens) and int(unsigned[place := unsigned.argmax()]) >= self.vocab_size:
            raise InputError(
                f"{file.ranges.path} read as {file.dtype} has the id {tokens[place]} at token {start + place}, beyond "
                f"vocab_size={self.vocab_size}. Raise vocab_size, or correct olmo_token_dtype."
            )
        return tokens.astype("<i4")


class LabelMasks(TokenFiles):
    """OLMo-core's label masks: for each token file, one with a byte for each id, which is 0 where that is no target."""

    kinds = "bu"

    def __init__(self, paths: Sequence[Path], tokens: TokenFiles, config: Data) -> None:
        if len(paths) != len(tokens.paths):
            raise InputError(
                f"olmo_label_mask_files has {len(paths)} file(s) for {len(tokens.paths)} token file(s). "
                "Give one for each, in the same order."
            )
        super().__init__(paths, "uint8", config)
        for path, count, other, wanted in zip(paths, self.counts, tokens.paths, tokens.counts, strict=True):
            if count != wanted:
                raise InputError(
                    f"{path} has {count} entries, and {other} has {wanted} tokens. "
                    "Give olmo_label_mask_files in the order of the token files."
                )

    def _sample(self, file: _File) -> np.ndarray:
        return self._read(file, 0, SAMPLE_TOKENS)

    def _read(self, file: _File, start: int, count: int) -> np.ndarray:
        mask = np.frombuffer(file.ranges.read(file.offset + start, min(count, file.tokens - start)), np.uint8)
        file.unchanged.check()
        if mask.max(initial=0) > 1:
            raise InputError(f"{file.ranges.path} holds more than 0 and 1. Check olmo_label_mask_files.")
        return mask.view(bool)
