"""The arguments of `maxtext export`."""

import re
import sys
from collections.abc import Sequence
from typing import Any

from maxtext.arguments import Parser
from maxtext.command import run
from maxtext.errors import InputError, brief
from maxtext.tools.export import export

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def main(argv: Sequence[Any]) -> None:
    """Writes a checkpoint's weights, architecture and tokenizer as a Hugging Face folder.

    A run stands for its newest checkpoint. OUT is a new or empty folder, and appears only when it is complete.

    Example:
      python -m maxtext.export maxtext_output/first first_hf --dtype bfloat16
    """
    parser = Parser("export", main, takes_config=False)
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT", help="a run's folder, or RUN/checkpoints/STEP")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_key("dtype", choices=("float32", "bfloat16", "float16"), help="the default is the run's weight_dtype")
    parser.add_key(
        "shard_size",
        metavar="SIZE",
        help="the most tensor data in one file, and about what is held in memory (default: 5GB)",
    )
    parser.add_key(
        "tokenizer", metavar="PATH", help="the run's tokenizer, if its checkpoint has no copy. none leaves it out"
    )
    parser.add_argument(
        "--plain",
        action="store_true",
        help="use our own names and config, for a model that no Hugging Face class computes",
    )
    parser.add_key(
        "adapters",
        choices=("merge", "peft", "none"),
        default="merge",
        help="merge a LoRA run's adapters (default), write only them for PEFT, or write the model without them",
    )
    options = parser.parse(argv)
    if options.shard_size is not None and options.adapters == "peft":
        raise InputError("--adapters peft writes one file, as PEFT reads no shards. Remove --shard-size.")
    shard_size = _size_in_bytes("5GB" if options.shard_size is None else options.shard_size)
    export(options.source, options.out, options.dtype, shard_size, options.tokenizer, options.plain, options.adapters)


def _size_in_bytes(text: str) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmg]i?|)b?", text.lower())
    if not size or float(size[1]) * UNITS[size[2]] < 1:
        raise InputError(f"--shard-size {brief(text)} must be a size above 0, such as 500MB or 5GB.")
    return int(float(size[1]) * UNITS[size[2]])


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
