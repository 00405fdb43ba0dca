"""`python -m maxtext.export`."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from maxtext import registry, storage
from maxtext.checkpoint import hf_config, hf_tokenizer, manifest, staging
from maxtext.checkpoint.hf_tokenizer import Specials
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.command import run
from maxtext.configs.checks import tokenizer_problem
from maxtext.configs.files import user_path
from maxtext.data.tokenizers import Tokenizer
from maxtext.errors import InputError, accessing, note
from maxtext.specs.model import model_spec

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def main(argv: Sequence[Any]) -> None:
    """Writes a checkpoint's weights, architecture and tokenizer as a Hugging Face folder.

    usage: export RUN_OR_CHECKPOINT OUT [--dtype TYPE] [--shard-size SIZE] [--tokenizer PATH]

    A run stands for its newest checkpoint. OUT is a new or empty folder, and appears only when it is whole.
      --dtype       float32, bfloat16 or float16. The default is the run's weight_dtype.
      --shard-size  The most tensor data in one file, and about what is held in memory. The default is 5GB.
      --tokenizer   Where the run's tokenizer is now, if it has moved. none leaves it out.

    Example:
      python -m maxtext.export maxtext_output/first first_hf --dtype bfloat16
    """
    options = _options(argv)
    saved, out = _checkpoint(options.source), staging.vacant(options.out)
    spec, theirs = model_spec(saved.config), hf_config.describe(saved.config)
    specials, files = _tokenizer(saved, options.tokenizer)
    dtype = options.dtype or saved.config.weight_dtype
    ids = {"bos_token_id": specials.bos, "eos_token_id": specials.eos, "pad_token_id": None}
    fields: dict[str, Any] = theirs.fields | ids | {"dtype": dtype, "torch_dtype": dtype}
    files["config.json"] = (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()
    if spec.moe and spec.routing.pools and spec.routing.pools.evaluation < spec.moe.experts:
        note(
            f"{fields['architectures'][0]} has no EMO pools. It computes this model as with "
            f"emo_eval_document_expert_pool={spec.moe.experts}, and not this run's {spec.routing.pools.evaluation}"
        )

    from maxtext.checkpoint import hf_weights  # It imports JAX.

    with staging.staged(out, last="config.json") as folder:
        for name, content in files.items():
            (folder / name).write_bytes(content)
        shards = hf_weights.write(saved.path, spec, theirs, folder, dtype, options.shard_size)
    size = sum(shards.sizes.values()) / 1e6
    print(f"Exported {saved.path} to {out}: {fields['architectures'][0]}, {size:,.1f} MB in {shards.count} file(s).")


def _checkpoint(source: str) -> Checkpoint:
    with accessing(source):
        path = manifest.find(user_path(source).absolute())
    if path is None:
        raise InputError(f"{source} holds no checkpoint. Give a run's folder, or RUN/checkpoints/STEP.")
    if not storage.exists(path / "manifest"):
        raise InputError(
            f"{path} has no manifest of its settings. If MaxText wrote it, train from it with its settings and "
            "load_parameters_path, learning_rate=0 steps=1, and export that run."
        )
    saved = manifest.read(path)
    for used in saved.plugins:
        if used["category"] in registry.IN_THE_MODEL:
            raise InputError(
                f"No Hugging Face class computes {used['name']} of the plug-in {used['source']}, so {path} cannot be "
                "exported. maxtext.Job reads its weights (docs/python.md)."
            )
    return saved


def _tokenizer(saved: Checkpoint, moved: str | None) -> tuple[Specials, dict[str, bytes]]:
    """A run on token files or synthetic data never opened its tokenizer, and may have none."""
    config, used = saved.config, saved.data.get("the tokenizer")
    specials = Specials(config.bos_token_id, config.eos_token_id)
    if moved == "none":
        return specials, {}
    if moved:  # For a run that had no tokenizer file, it is a Hugging Face one.
        kind = config.tokenizer_type if config.tokenizer_path and config.tokenizer_type != "bytes" else "huggingface"
        config = config.model_copy(update={"tokenizer_path": moved, "tokenizer_type": kind})
    try:
        if config.tokenizer_type != "bytes" and not config.tokenizer_path:
            raise InputError("This run has no tokenizer_path.")
        if not tokenizer_problem(config):
            specials = _specials(Tokenizer(config), config.bos_token_id, used, config.tokenizer_type == "bytes")
        return specials, hf_tokenizer.files(config, specials)
    except InputError as error:
        if used or moved:
            raise InputError(f"{error} Give the run's tokenizer as --tokenizer PATH, or --tokenizer none.") from error
        note(f"no tokenizer is exported. {error} --tokenizer PATH adds one")
        return specials, {}


def _specials(tokenizer: Tokenizer, bos: int | None, used: str | None, rewritten: bool) -> Specials:
    """`used` is the fingerprint of the tokenizer that the run trained with."""
    if used and used != tokenizer.fingerprint:
        note("the exported tokenizer is not the same file as the one that the run trained with")
    adds_bos = bool(len(tokenizer.prefix))
    if used and not rewritten and adds_bos != tokenizer.vocabulary.adds_bos:
        note(f"the run had add_bos={str(adds_bos).lower()}, but the tokenizer's own template, which is kept, differs")
    return Specials(tokenizer.vocabulary.bos if bos is None else bos, tokenizer.eos, adds_bos)


def _options(argv: Sequence[Any]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="maxtext export", add_help=False)
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--shard-size", "--shard_size", default="5GB")
    parser.add_argument("--tokenizer")
    # The other commands spell their options as keys.
    keys = ("dtype=", "shard_size=", "tokenizer=")
    options = parser.parse_args([f"--{word}" if word.startswith(keys) else word for word in map(str, argv[1:])])
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([kmg]i?|)b?", options.shard_size.lower())
    if not size or float(size[1]) * UNITS[size[2]] < 1:
        raise InputError(f"--shard-size {options.shard_size} must be a size above 0, such as 500MB or 5GB.")
    options.shard_size = int(float(size[1]) * UNITS[size[2]])
    return options


if __name__ == "__main__":
    run(main, sys.argv, takes_config=False)
