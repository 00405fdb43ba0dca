"""What the readers of documents have in common."""

import bisect
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from maxtext.data.sources.files import Unchanged, is_compressed, opened
from maxtext.errors import InputError, brief

__all__ = ["MAX_DOCUMENT_BYTES", "Documents", "Source", "Unchanged", "is_compressed", "opened", "too_long"]

MAX_DOCUMENT_BYTES = 2**26  # A document is tokenized in one piece, which takes about a hundred times its size.
Document = str | np.ndarray  # Text, or token ids as int32.


class Source(Protocol):
    """The documents of one file, or of several."""

    @property
    def fingerprint(self) -> str:
        """Of the documents: not of the file's name, compression or line endings."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Document: ...


class Documents:
    """The documents of several files, numbered through."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = [source for source in sources if len(source)]
        self.starts = [0, *itertools.accumulate(map(len, self.sources))]
        self.fingerprint = hashlib.sha256("".join(source.fingerprint for source in self.sources).encode()).hexdigest()

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, index: int) -> Document:
        file = bisect.bisect_right(self.starts, index) - 1
        return self.sources[file][index - self.starts[file]]


class Column(NamedTuple):
    """The field of a record that holds its document. Each `where` is the file and the record, to start a message."""

    name: str
    key: str = "train_data_columns"
    vocab_size: int = 0  # Above 0, the field has token ids.

    def document(self, value: Any, where: str) -> Document:
        switch = f"tokenize_{self.key.partition('_')[0]}_data"
        if self.vocab_size:
            if isinstance(value, str | bytes):
                raise InputError(f"{where} has text in the field {self.name!r}, and not ids. Set {switch}=true.")
            return self.ids(value, where)
        if isinstance(value, list | np.ndarray):
            raise InputError(f"{where} has a list in the field {self.name!r}. If it has token ids, set {switch}=false.")
        if not isinstance(value, str | bytes):
            raise InputError(f"{where} has no text in the field {self.name!r}, but {brief(value, 40)}. Remove it.")
        try:
            text = value if isinstance(value, str) else value.decode()
            size = len(text.encode())  # JSON can spell half of a surrogate pair, which no tokenizer takes.
        except UnicodeError as error:
            raise InputError(f"{where} is not UTF-8 text ({error.args[-1]}). Save the file as UTF-8.") from error
        if size > MAX_DOCUMENT_BYTES:
            raise too_long(where)
        return text

    def missing(self, fields: Iterable[str], where: str) -> InputError:
        return InputError(
            f"{where} has no field {self.name!r}. Its fields are {brief(list(fields))}; {self.key} names the one."
        )

    def ids(self, value: Any, where: str) -> np.ndarray:
        plain = isinstance(value, list) and set(map(type, value)) <= {int}
        ids = np.array(value) if plain else value
        if not isinstance(ids, np.ndarray) or ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            raise InputError(f"{where} has no list of token ids in the field {self.name!r}, but {brief(value, 40)}.")
        if 4 * len(ids) > MAX_DOCUMENT_BYTES:
            raise too_long(where)
        if len(ids) and (int(ids.max()) >= self.vocab_size or (ids.dtype.kind == "i" and ids.min() < 0)):
            wrong = ids.min() if ids.min() < 0 else ids.max()
            raise InputError(
                f"{where} has the id {wrong}, outside vocab_size={self.vocab_size}. Raise that, or check the file."
            )
        return ids.astype("<i4")


def packed(document: Document) -> bytes:
    return document.encode() if isinstance(document, str) else document.tobytes()


def too_long(where: object) -> InputError:
    return InputError(
        f"{where} is a document of over {MAX_DOCUMENT_BYTES >> 20} MiB, the limit. "
        "Split it into several files or records."
    )
