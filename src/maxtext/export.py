"""`python -m maxtext.export`."""

import argparse
import json
import re
import sys
from collections.abc import Sequence
from typing import Any

from maxtext import registry
from maxtext.checkpoint import manifest, origin, record
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.checkpoint.record import Record
from maxtext.command import run
from maxtext.convert.huggingface.families.catalogue import FAMILIES
from maxtext.convert.huggingface.tokenizer import stop_ids, tokenizer
from maxtext.convert.huggingface.weights import write_config
from maxtext.errors import InputError, accessing, note
from maxtext.specs.model import model_spec
from maxtext.storage import access, atomic

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def main(argv: Sequence[Any]) -> None:
    """Writes a checkpoint's weights, architecture and tokenizer as a Hugging Face folder.

    usage: export RUN_OR_CHECKPOINT OUT [--dtype TYPE] [--shard-size SIZE] [--tokenizer PATH] [--plain]

    A run stands for its newest checkpoint. OUT is a new or empty folder, and appears only when it is whole.
      --dtype       float32, bfloat16 or float16. The default is the run's weight_dtype.
      --shard-size  The most tensor data in one file, and about what is held in memory. The default is 5GB.
      --tokenizer   The run's tokenizer, if its checkpoint has no copy. none leaves it out.
      --plain       Under our own names and with our config, for a model that no Hugging Face class computes.

    Example:
      python -m maxtext.export maxtext_output/first first_hf --dtype bfloat16
    """
    options = _options(argv)
    trained, out = _record(options.source), atomic.vacant(options.out)
    saved = trained.saved
    dtype, kept = options.dtype or saved.config.weight_dtype, trained.files
    theirs = None if options.plain else _described(saved, kept)
    specials, files = tokenizer.exported(trained, options.tokenizer)
    if theirs:
        fields = theirs.fields | stop_ids.in_config(theirs.fields, specials) | {"dtype": dtype, "torch_dtype": dtype}
        files[last := origin.CONFIG] = (json.dumps(fields, indent=2, sort_keys=True) + "\n").encode()
        files |= stop_ids.generation_config(kept.get(origin.GENERATION), fields, specials)
        tokenizer.check_class(FAMILIES[fields["model_type"]].own_tokenizer, files)
    else:
        files[last := write_config.PLAIN_CONFIG] = write_config.plain(
            saved.config, [x["source"] for x in _parts(saved)]
        ).encode()

    from maxtext.convert.huggingface.weights import save  # It imports JAX.

    with atomic.staged(out, last=last) as folder:
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        if theirs:
            shards = save.write(saved.path, model_spec(saved.config), theirs, folder, dtype, options.shard_size)
        else:
            shards = save.write_plain(saved.path, folder, dtype, options.shard_size)
    size, form = sum(shards.sizes.values()) / 1e6, theirs.fields["architectures"][0] if theirs else "plain weights"
    print(f"Exported {saved.path} to {out}: {form}, {size:,.1f} MB in {shards.count} file(s).")


def _parts(saved: Checkpoint) -> list[dict[str, str]]:
    """The model's plug-ins."""
    return [used for used in saved.plugins if used["category"] in registry.IN_THE_MODEL]


def _described(saved: Checkpoint, kept: origin.Files) -> write_config.Description:
    for used in _parts(saved):
        raise InputError(
            f"No Hugging Face class computes {used['name']} of the plug-in {used['source']}. "
            "--plain writes this model's weights under our own names."
        )
    config, spec = saved.config, model_spec(saved.config)
    source = kept.get(origin.CONFIG)
    theirs = write_config.as_it_came(config, json.loads(source)) if source else write_config.describe(config)
    if lost := spec.mtp_depth - sum(theirs.fields.get(name, 0) for name in write_config.MTP_FIELDS):
        note(
            f"{theirs.fields['architectures'][0]} has no place for {lost} of mtp_num_layers={spec.mtp_depth}, so the "
            "export leaves them out. The next token's logits do not use them. --plain keeps them"
        )
    if spec.moe and spec.routing.pools and spec.routing.pools.evaluation < spec.moe.experts:
        note(
            f"{theirs.fields['architectures'][0]} has no EMO pools. It computes this model as with "
            f"emo_eval_document_expert_pool={spec.moe.experts}, and not this run's {spec.routing.pools.evaluation}"
        )
    return theirs


def _record(source: str) -> Record:
    with accessing(source):
        path = record.step_of(source)
    if path is None:
        raise InputError(f"{source} holds no checkpoint. Give a run's folder, or RUN/checkpoints/STEP.")
    if not access.exists(path / "manifest"):
        raise InputError(
            f"{path} has no manifest of its settings. If MaxText wrote it, train from it with its settings and "
            "load_parameters_path, learning_rate=0 steps=1, and export that run."
        )
    return Record(manifest.read(path))


def _options(argv: Sequence[Any]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="maxtext export", add_help=False)
    parser.add_argument("source", metavar="RUN_OR_CHECKPOINT")
    parser.add_argument("out", metavar="OUT")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--shard-size", "--shard_size", default="5GB")
    parser.add_argument("--tokenizer")
    parser.add_argument("--plain", action="store_true")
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
