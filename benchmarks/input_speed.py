"""The input pipeline alone: tokens/s, seconds to the first batch, and peak memory, each in a process of its own.

    python benchmarks/input_speed.py DOCUMENTS.jsonl TOKENIZER.json

The documents are repeated to 20 MB, and to ten times that. Token files are random, and the largest is sparse.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

import numpy as np

ROWS, SECONDS = 64, 15


def measure(settings: list[str]) -> None:
    began = time.perf_counter()
    from maxtext.configs.pyconfig import initialize
    from maxtext.data.loader import Loader

    config = initialize([None, "num_epoch=9999", "vocab_size=262144", *settings])
    batches = Loader(config, "train", ROWS).batches({})
    next(batches)
    start = time.perf_counter()
    for limit in (2, 2 + SECONDS):  # The first part takes what was made ahead.
        since, tokens = time.perf_counter(), 0
        while time.perf_counter() < start + limit:
            tokens += int(np.count_nonzero(next(batches)[0].padding_mask))
    # getrusage would give the parent's peak.
    peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
    print(f"{tokens / (time.perf_counter() - since) / 1e6:.2f} | {start - began:.1f} | {peak:.0f} |")


def bytes_read(settings: list[str]) -> None:
    """By the last host, for 100 batches of 64 rows, with the start."""
    from maxtext.configs.pyconfig import initialize
    from maxtext.data.loader import Loader

    def so_far() -> int:
        return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])

    data = Loader(initialize([None, "num_epoch=9999", "vocab_size=262144", *settings]), "train", 64)
    for hosts in (1, 4, 64):
        before = so_far()
        deque(itertools.islice(data.batches({}, own=range(64 - 64 // hosts, 64)), 100), 0)
        print(f"One of {hosts} host(s) reads {(so_far() - before) / 2**20:.1f} MiB for 100 batches of 64 rows.")


def grain_alone(documents: list[np.ndarray], length: int = 2048) -> float:
    """Grain's own shuffling and first-fit packing, of ids that are in memory and cut to a row."""
    import grain

    source = grain.MapDataset.source([{"ids": ids[:length]} for ids in documents]).shuffle(0)
    packed = grain.experimental.FirstFitPackIterDataset(
        source.to_iter_dataset(grain.ReadOptions(num_threads=0)), length_struct={"ids": length}, num_packing_bins=128
    )
    began = time.perf_counter()
    tokens = sum(np.count_nonzero(batch["ids_segment_ids"]) for batch in packed.batch(ROWS))
    return tokens / (time.perf_counter() - began) / 1e6


def tokenizer_alone(file: str, texts: list[str]) -> float:
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(file)
    for part in (texts[:300], texts):  # The first part warms it up.
        began = time.perf_counter()
        tokens = sum(len(item.ids) for item in tokenizer.encode_batch_fast(part, add_special_tokens=False))
    return tokens / (time.perf_counter() - began) / 1e6


def main() -> None:
    import pyarrow.parquet

    from maxtext.data.readers import megatron

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("documents", type=Path)
    parser.add_argument("tokenizer")
    options, random = parser.parse_args(), np.random.default_rng(0)
    texts = [json.loads(line)["text"] for line in options.documents.read_text().splitlines() if line.strip()]
    copies = -(-20_000_000 // sum(map(len, texts)))
    print("| Input | Million tokens/s | Seconds to the first batch | Peak MiB |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:

        def row(name: str, *settings: str) -> None:
            print(f"| {name} | ", end="", flush=True)
            subprocess.run([sys.executable, __file__, "--measure", f"data_cache_dir={folder}", *settings], check=True)

        print(f"| The tokenizer alone | {tokenizer_alone(options.tokenizer, texts * copies):.2f} | | |")
        for times in (1, 10):
            many = [f"{copy} {text}" for copy in range(copies * times) for text in texts]
            Path(folder, "jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in many))
            pyarrow.parquet.write_table(pyarrow.table({"text": many}), f"{folder}/parquet", 1000)
            for kind in ("jsonl", "parquet"):
                files = ["dataset_type=grain", f"grain_file_type={kind}", f"grain_train_files={folder}/{kind}"]
                tokenizer = ["tokenizer_type=huggingface", f"tokenizer_path={options.tokenizer}", "add_bos=auto"]
                row(f"{kind}, {20 * times} MB", *files, *tokenizer)
        documents = [random.integers(50_000, size=size, dtype=np.int32) for size in random.geometric(1e-3, 50_000)]
        print(f"| Grain's packing of ids in memory | {grain_alone(documents):.2f} | | |")
        megatron.write(Path(folder, "a.idx"), Path(folder, "a.bin"), documents, 50_000)
        row("Megatron, 100 MB", "dataset_type=grain", "grain_file_type=mmap", f"grain_train_files={folder}/a")
        tokens = ["dataset_type=olmo_grain", "olmo_token_dtype=uint16"]
        row("A token file, 100 MB", *tokens, f"olmo_train_files={folder}/a.bin")
        with Path(folder, "sparse").open("wb") as file:
            file.truncate(10**11)
        sparse = [*tokens, f"olmo_train_files={folder}/sparse"]
        row("A sparse token file, 100 GB, whose rows the n-gram filter all masks", *sparse)
        row("The same without the filter", *sparse, "olmo_apply_ngram_filter=false")
        jsonl = ["dataset_type=grain", "grain_file_type=jsonl", f"grain_train_files={folder}/jsonl"]
        bytes_read([*jsonl, *tokenizer, f"data_cache_dir={folder}"])


if __name__ == "__main__":
    measure(sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main()
