"""Writes documents in each format, with other code than reads them."""

import gzip
import json
import struct

import numpy as np
import pyarrow
import pyarrow.parquet
from array_record.python.array_record_module import ArrayRecordWriter
from tensorboardX.record_writer import masked_crc32c


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def example(**features):
    def feature(value):
        if isinstance(value, str):
            return field(1, field(1, value.encode()))
        return field(3, field(1, b"".join(map(varint, value))))

    return field(1, b"".join(field(1, field(1, name.encode()) + field(2, feature(x))) for name, x in features.items()))


def jsonl(path, documents, column="text"):
    content = "".join(json.dumps({"url": "x", column: document}) + "\n" for document in documents).encode()
    if path.suffix.lower() in (".zst", ".zstd"):
        content = pyarrow.compress(content, "zstd", asbytes=True)
    path.write_bytes(gzip.compress(content) if path.suffix.lower() == ".gz" else content)


def parquet(path, documents, column="text"):
    pyarrow.parquet.write_table(pyarrow.table({"url": ["x"] * len(documents), column: documents}), path, 3)


def tfrecord(path, documents, column="text"):
    records = (example(url="x", **{column: document}) for document in documents)
    parts = (part for record in records for part in (struct.pack("<Q", len(record)), record))
    path.write_bytes(b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts))


def arrayrecord(path, documents, column="text", group=1):
    writer = ArrayRecordWriter(str(path), f"group_size:{group}")
    for document in documents:
        writer.write(example(url="x", **{column: document}))
    writer.close()


def mmap(path, documents, column=None):
    """Each document is two sequences, as with Megatron's --split-sentences."""
    sequences = [part for document in documents for part in (document[:1], document[1:])]
    sizes = [len(sequence) for sequence in sequences]
    offsets, firsts = [2 * sum(sizes[:n]) for n in range(len(sizes))], range(0, len(sizes) + 1, 2)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(sizes), len(firsts))
    tables = struct.pack(f"<{len(sizes)}i{len(sizes)}q{len(firsts)}q", *sizes, *offsets, *firsts)
    path.with_suffix(".idx").write_bytes(header + tables)
    np.array([token for sequence in sequences for token in sequence], "<u2").tofile(path.with_suffix(".bin"))


def tfds(root, documents, write=tfrecord, kind="tfrecord"):
    folder = root / "c4/en/3.1.0"
    folder.mkdir(parents=True)
    for number, shard in enumerate(shards := [documents[:4], documents[4:]]):
        write(folder / f"c4-train.{kind}-{number:05}-of-00002", shard)
    splits = [{"name": "train", "shardLengths": [str(len(shard)) for shard in shards]}]
    (folder / "dataset_info.json").write_text(json.dumps({"name": "c4", "fileFormat": kind, "splits": splits}))
