"""Hashes a document by its content alone, and stores the hashes of texts beside the token ids made from them.

The hash decides which documents eval_fraction holds out, so it is part of the checkpoint format.
"""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from maxtext.data.readers.conversations import StoredConversation
from maxtext.data.readers.documents import Document
from maxtext.data.readers.files import Ranges
from maxtext.errors import InputError, accessing
from maxtext.storage import access, buckets

HASH_BYTES = 8
SUFFIX = ".hashes"  # NAME.hashes has a hash for each document of NAME.bin.


def text_of(document: str | StoredConversation) -> str:
    """Returns a text as it is, and of a conversation the contents of its messages, which no template has touched."""
    if isinstance(document, str):
        return document
    return "\n".join(str(message.get("content") or "") for message in document.parse()[0])


def of_document(document: Document) -> bytes:
    """Returns the hash of token ids, or of a text without its ASCII white space, in which copies often differ."""
    content = document.tobytes() if isinstance(document, np.ndarray) else b"".join(text_of(document).encode().split())
    return hashlib.sha256(content).digest()[:HASH_BYTES]


def as_fraction(digest: bytes) -> float:
    """Returns a hash as a number from 0 to 1."""
    return int.from_bytes(digest, "big") / 2 ** (8 * HASH_BYTES)


def write(data: Path, documents: Iterable[Document]) -> None:
    """Stores the hashes of the documents from which the token file `data` was made."""
    path = data.with_suffix(SUFFIX)
    with accessing(path), buckets.atomic_write(path) as temporary:
        temporary.write_bytes(b"".join(map(of_document, documents)))


def stored(data: Path, documents: int, cache: Path) -> Ranges | None:
    """Opens the hashes beside the token file `data`, or beside the target of that link, if there are any."""
    for file in (data,) if access.is_remote(data) else (data, data.resolve()):
        if access.is_file(path := file.with_suffix(SUFFIX)):
            if buckets.stamp(path)[0] != HASH_BYTES * documents:
                raise InputError(
                    f"{path} does not have a hash for each of the {documents:,} documents of {data.name}. Remove it, "
                    "and run prepare_data again."
                )
            return Ranges(buckets.local_copy(path, cache))
    return None
