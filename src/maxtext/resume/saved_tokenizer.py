"""Chooses the tokenizer and the chat template that a job's checkpoints keep. No JAX is loaded."""

import json
from typing import NamedTuple

from maxtext.checkpoint import origin
from maxtext.checkpoint.record import Record, StartingPoint
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.tokenizer import files as tokenizer_files
from maxtext.data.mixing.mixture_config import entries
from maxtext.data.tokenization import prepared
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.data.tokenization.vocabularies import Vocabulary, same_ids
from maxtext.errors import quietly
from maxtext.resume.tokenization import (
    TrainingTokenizer,
    began_mismatched,
    is_local,
    trained_with,
    try_open,
    vocabulary_in,
)


class SavedTokenizer(NamedTuple):
    """Holds the tokenizer's fingerprint and files that a run's checkpoints store."""

    fingerprint: str | None
    files: origin.Files


def tokenizer_to_save(config: Config, start: StartingPoint) -> SavedTokenizer:
    """Returns the fingerprint and the files that the checkpoints of this job keep."""
    run = Record(start.saved) if start.saved else None
    if run and began_mismatched(config, start):
        return SavedTokenizer(None, run.saved.origin)
    trained, files = run and trained_with(run), run.files if run else {}
    if origin.CONFIG not in files:
        source = origin.of_source(config)
        files = (origin.without_tokenizer(source) if trained or files else source) | files
    fingerprint = trained.fingerprint if trained else ""
    reads_no_ids = config.dataset_type == "synthetic" and not config.has_named_evals
    if reads_no_ids and not (start.kind == "random" and is_local(config)):
        return SavedTokenizer(fingerprint, files)

    with quietly():
        sources = [config.updated(entry.own) for entry in entries(config, "train") if config.reads_documents]
    shards, tokenizes = prepared.in_training(config), any(source.tokenizes("train") for source in sources)
    needed = tokenizes or config.has_named_evals or shards or files or is_local(config)
    if ours := try_open(config) if needed else None:
        files = _with_tokenizer(files, config, ours)
    elif shards and (before := vocabulary_in(config, files)):
        of_shards = TrainingTokenizer("", next(iter(shards.values())), run.config if run else config)
        files = files if of_shards.agrees_with(before) else origin.without_ids(files)
    if (config.use_sft or any(source.use_sft for source in sources)) and (own := _own_template(config)):
        files = origin.without_templates(files) | own

    if tokenizes:
        return SavedTokenizer(Tokenizer(config, quiet=True).fingerprint, files)
    changed = ours and trained and not trained.agrees_with(ours)
    return SavedTokenizer(next(iter(shards.values()), "" if changed else fingerprint), files)


def _own_template(config: Config) -> origin.Files:
    """Returns the files of a chat template that the settings give in place of the tokenizer's."""
    if not (config.chat_template or config.chat_template_path):
        return {}
    from maxtext.data.chat.templates import template_of  # Only conversations need Jinja.

    named = {"default": template_of(config)[1], "tool_use": template_of(config, for_tools=True)[1]}
    files = {origin.TEMPLATE: named["default"].encode()}
    if named["tool_use"] != named["default"]:
        files[origin.TOOL_TEMPLATE] = named["tool_use"].encode()
        files[origin.OWN_TEMPLATES] = json.dumps({"chat_template": named}).encode()
    return files


def _with_tokenizer(files: origin.Files, config: Config, ours: Vocabulary) -> origin.Files:
    """Returns the inherited `files` with the job's tokenizer in place of theirs."""
    own, before = tokenizer_files.copied(config), vocabulary_in(config, files)
    same = same_ids(before, ours) if before else config.tokenizer_type != "bytes"
    if not same and before and origin.TOKENIZER in own.keys() & files.keys():  # Its ids hold if it has only grown.
        same = tokenizer_files.extends(own[origin.TOKENIZER], files[origin.TOKENIZER])
    if not same:
        return origin.without_ids(files) | own
    alone = own == {origin.TOKENIZER: files.get(origin.TOKENIZER)}
    if alone and before and (before.bos, before.eos) == (ours.bos, ours.eos):  # It keeps the files that it came with.
        return files
    return origin.without_tokenizer(files) | own
