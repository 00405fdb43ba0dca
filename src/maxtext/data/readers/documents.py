"""Defines what the readers of documents have in common: their interface, the checks of a record, and bad records."""

import bisect
import hashlib
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from maxtext.data.readers import conversations, conversations_v1
from maxtext.data.readers.conversations import StoredConversation
from maxtext.errors import InputError, brief, warn

MAX_DOCUMENT_BYTES = 2**26  # A document is tokenized in one piece, which takes about a hundred times its size.
NAMED_RECORDS = 10  # After this many bad records, warnings name ever fewer.
Document = str | StoredConversation | np.ndarray  # An array has token ids, as int32.


class Source(Protocol):
    """The documents of one file, or of several."""

    @property
    def fingerprint(self) -> str:
        """A hash of the documents, which does not depend on the file's name, compression or line endings."""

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


class BadRecords:
    """Counts the records that a run skips, up to max_bad_records. Each counts once, however often it is met."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.problems: set[str] = set()

    def add(self, problem: str) -> None:
        if problem in self.problems:
            return
        if len(self.problems) >= self.limit:
            spent = f"That is more than max_bad_records={self.limit}." if self.limit else "max_bad_records skips it."
            raise InputError(f"{problem} {spent}")
        self.problems.add(problem)
        if (count := len(self.problems)) <= NAMED_RECORDS or count.bit_count() == 1:
            warn(f"skipped bad record {count} of max_bad_records={self.limit}: {problem}")


class Column(NamedTuple):
    """Takes documents from one field of records. Each `where` names the file and the record, to start a message."""

    name: str
    key: str = "train_data_columns"
    vocab_size: int = 0  # Above 0, the field has token ids.
    conversation: tuple[str, ...] = ()  # With use_sft: the fields that the user has named.
    bad_records: BadRecords | None = None
    chat_version: int = 2

    @property
    def normalizes(self) -> bool:
        """Whether records can be conversations in any of their usual forms."""
        return bool(self.conversation) and self.chat_version > 1

    @property
    def _forms(self) -> Any:
        return conversations if self.normalizes else conversations_v1

    @property
    def empty(self) -> Document:
        return np.zeros(0, "<i4") if self.vocab_size else ""

    def fields(self, present: Collection[str], where: str) -> list[str]:
        """Returns the `present` fields of a table or a record that can make a document."""
        choices = self._forms.choices(self.conversation) if self.conversation else [(self.name,)]
        if not (found := [name for names in choices if set(names) <= set(present) for name in names]):
            raise self.missing(present, where)
        chats = self.conversation and (set(found) != {"text"} or not self.normalizes)
        return [*dict.fromkeys([*found, *(name for name in self._forms.OPTIONAL if chats and name in present)])]

    def of(self, record: Mapping[str, Any], where: str) -> Document:
        """Returns the document in a record."""
        if not self.conversation:
            if self.name not in record:
                raise self.missing(record, where)
            return self.document(record[self.name], where)
        self.fields(record, where)
        return self.document(self._forms.stored(record, self.conversation, where), where)

    def unless_bad(self, parse: Callable[..., Document], *arguments: Any) -> Document:
        """Returns what `parse` makes of a record. A bad record is counted, and becomes an empty document."""
        try:
            return parse(*arguments)
        except InputError as error:
            if not self.bad_records:
                raise
            self.bad_records.add(str(error))
            return self.empty

    def document(self, value: Any, where: str) -> Document:
        """Checks a field's value, and returns it as a document."""
        switch = f"tokenize_{self.key.partition('_')[0]}_data"
        if value is None:
            return self.empty
        if self.vocab_size:
            if isinstance(value, str | bytes):
                raise InputError(f"{where} has text in the field {self.name!r}, and not ids. Set {switch}=true.")
            return self.ids(value, where)
        if isinstance(value, list | np.ndarray):
            raise InputError(
                f"{where} has a list in the field {self.name!r}. If it has token ids, set {switch}=false, "
                "and if it has messages, use_sft=true."
            )
        if not isinstance(value, str | bytes | StoredConversation):
            raise InputError(f"{where} has no text in the field {self.name!r}, but {brief(value, 40)}. Remove it.")
        try:
            text = value.decode() if isinstance(value, bytes) else value
            size = len(to_bytes(text))
        except UnicodeEncodeError as error:  # JSON can spell this, and no tokenizer takes it.
            raise InputError(
                f"{where} has the escape \\u{ord(error.object[error.start]):x} without the other half of its surrogate "
                "pair, as when an emoji is cut in two. Remove that escape."
            ) from error
        except UnicodeError as error:
            raise InputError(f"{where} is not UTF-8 text ({error.args[-1]}). Save the file as UTF-8.") from error
        if size > MAX_DOCUMENT_BYTES:
            raise too_long(where)
        return text

    def missing(self, fields: Iterable[str], where: str) -> InputError:
        """Returns the error for a record that has only these other `fields`."""
        usual = [" and ".join(map(repr, names)) for names in self._forms.choices(self.conversation or ("text",))]
        wanted = f"{', '.join(dict.fromkeys(usual[:-1]))}, or {usual[-1]}" if self.conversation else repr(self.name)
        has_chat = any(set(names) <= set(fields) for names in conversations.USUAL if names != conversations.TEXT)
        chat = " Conversations need use_sft=true." if has_chat and not self.conversation else ""
        return InputError(
            f"{where} has no field {wanted}. Its fields are {brief(list(fields))}; {self.key} names the one.{chat}"
        )

    def ids(self, value: Any, where: str) -> np.ndarray:
        """Checks a field's token ids, and returns them as int32."""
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


def to_bytes(document: Document) -> bytes:
    """Returns the bytes that stand for a document in fingerprints and temporary files."""
    if isinstance(document, StoredConversation):
        return document.to_bytes()
    return document.encode() if isinstance(document, str) else document.tobytes()


def too_long(where: object) -> InputError:
    return InputError(
        f"{where} is a document of over {MAX_DOCUMENT_BYTES >> 20} MiB, the limit. "
        "Split it into several files or records."
    )


def json_problem(error: Exception) -> str:
    """Returns what is wrong with some JSON, without the parser's own count of lines and columns."""
    return getattr(error, "msg", brief(error)).removesuffix(" at").removesuffix(" starting")
