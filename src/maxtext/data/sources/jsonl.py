"""A file of JSON lines, each a document.

The first use reads and checks the whole file, and caches where each line starts. A gzipped file has no random access,
so its unpacked lines are cached too.
"""

import hashlib
import json
import os
import tempfile
from array import array
from pathlib import Path

import numpy as np

from maxtext.data.sources.documents import MAX_DOCUMENT_BYTES, Unchanged, is_compressed, opened, too_long
from maxtext.errors import InputError, accessing, brief


class JsonlFile:
    def __init__(self, path: Path, column: str, column_key: str, cache: Path) -> None:
        self.path, self.column, self.column_key = path, column, column_key
        with accessing(path):
            stat = path.stat()
        identity = repr((str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ino, column))
        entry = cache / f"jsonl-{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
        self.lines = entry / "lines" if is_compressed(path) else path
        with accessing(f"data_cache_dir={cache}"):
            if not entry.exists():
                self._index(entry)
            self.offsets = np.fromfile(entry / "offsets", "<i8")
            self.fingerprint = (entry / "fingerprint").read_text()
        self.unchanged = Unchanged(self.lines)

    def __len__(self) -> int:
        return len(self.offsets)

    def __getitem__(self, index: int) -> str:
        self.unchanged.check()
        with accessing(self.lines), self.lines.open("rb") as file:
            file.seek(self.offsets[index])
            return self._text(file.readline(), str(self.path))

    def _index(self, entry: Path) -> None:
        """Builds the entry under another name and renames it, so that an interrupted run leaves no half of one."""
        entry.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=entry.parent) as scratch:
            draft = Path(scratch, "entry")
            draft.mkdir()
            offsets, digest, offset = array("q"), hashlib.sha256(), 0
            with (draft / "lines").open("wb") as copy, opened(self.path, "rb") as file:
                for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_BYTES + 1), b""), start=1):
                    if text := self._text(line, f"{self.path}, line {number},"):
                        offsets.append(offset)
                        digest.update(hashlib.sha256(text.encode()).digest())
                    offset += len(line)
                    if is_compressed(self.path):
                        copy.write(line)
            np.array(offsets, "<i8").tofile(draft / "offsets")
            (draft / "fingerprint").write_text(digest.hexdigest())
            try:
                os.rename(draft, entry)
            except OSError:
                if not entry.exists():  # Otherwise another run has just made the same entry.
                    raise

    def _text(self, line: bytes, where: str) -> str:
        if len(line) > MAX_DOCUMENT_BYTES:
            raise too_long(where)
        try:
            decoded = line.decode("utf-8-sig")
            record = json.loads(decoded) if decoded.strip() else {self.column: ""}
            text = record.get(self.column) if isinstance(record, dict) else None
            if isinstance(text, str):
                text.encode()  # JSON can spell half of a surrogate pair, which no tokenizer takes.
                return text
        except UnicodeError as error:
            raise InputError(f"{where} is not UTF-8 text ({error.args[-1]}). Save the file as UTF-8.") from error
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", brief(error))
            raise InputError(
                f"{where} is not valid JSON ({problem}). Each line must be one JSON object, ended by LF."
            ) from error
        if isinstance(record, dict) and self.column in record:
            raise InputError(
                f"{where} has no text in the field {self.column!r}, but {brief(text, 40)}. Remove the line."
            )
        found = f"Its fields are {brief(list(record))}" if isinstance(record, dict) else "It is not a JSON object"
        raise InputError(f"{where} has no text in the field {self.column!r}. {found}; {self.column_key} names the one.")
