"""Checks the settings of `train_tokenizer`, writes the tokenizer, and prints how well it compresses each source."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from maxtext.configs import pyconfig
from maxtext.configs.data_checks import missing_training_files
from maxtext.configs.files import Settings, is_set
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.tokenizer import files as tokenizer_files
from maxtext.convert.huggingface.tokenizer.files import DEFINITION, SETTINGS
from maxtext.data.mixing.mixture_config import entries
from maxtext.data.tokenization import bpe, sample
from maxtext.data.tokenization.sample import SampledSource
from maxtext.data.tokenization.vocabularies import USUAL_NAMES
from maxtext.errors import InputError, brief, note, quietly, warn
from maxtext.metrics.tables import aligned
from maxtext.resume.tokenization import MORE_ROWS
from maxtext.storage import access, atomic, globs, hub
from maxtext.storage.outputs import check_writable
from maxtext.storage.paths import user_path

DEFAULT_NAMES = {"bos": "<|begin_of_text|>", "eos": "<|end_of_text|>"}


def train_tokenizer(argv: Sequence[Any]) -> None:
    """Trains or extends a tokenizer as the config in `argv` says."""
    given, beside = pyconfig.given_by(argv)
    if not is_set(given, "tokenizer_path"):
        raise InputError("train_tokenizer needs the name of a new file to write, as in tokenizer_path=tokenizer.json.")
    config = pyconfig.announced(given, beside, in_use=(), trains=False)
    path = _new_file(config)
    _check_spellings(config)
    if config.report_file:
        note("without effect here: report_file")
    if config.base_tokenizer_path:
        tokenizer, companions = _extended(config, given, path)
        report = []
    else:
        sources = _open_sources(config, path)
        tokenizer, companions = _trained(config, sources), {}
        report = ["", *_compression(tokenizer, sources)]
    _new_file(config)  # Again, as minutes can have passed.
    for name, content in companions.items():
        atomic.write_file(path.parent / name, content)
    atomic.write_file(path, tokenizer.to_str(pretty=True).encode())
    shown = _asked_for(config) if config.base_tokenizer_path else _added(tokenizer)
    print(f"Wrote {', '.join([config.tokenizer_path, *companions])}, with {_size(tokenizer):,} tokens.")
    print("\n".join([*(f"  {tokenizer.token_to_id(name)}: {name}" for name in shown), *report]))


def _new_file(config: Config) -> Path:
    name = config.tokenizer_path
    if config.tokenizer_type != "huggingface":
        raise InputError(
            f"train_tokenizer writes a Hugging Face tokenizer, which tokenizer_type={config.tokenizer_type} would not "
            "read. Set tokenizer_type=huggingface."
        )
    if name.startswith(hub.PREFIX) or name.endswith("/") or access.is_folder(user_path(name)):
        raise InputError(f"tokenizer_path={name} must be a new file, such as tokenizer.json in a folder of yours.")
    if access.exists(path := user_path(name)):
        raise InputError(
            f"tokenizer_path={name} exists, and weights may depend on it. Give a new file. To add tokens to this one, "
            "name it in base_tokenizer_path."
        )
    check_writable("tokenizer_path", name)
    return path


def _asked_for(config: Config) -> list[str]:
    return [*config.tokenizer_special_tokens, *config.tokenizer_added_tokens]


def _check_spellings(config: Config) -> None:
    for key in ("tokenizer_special_tokens", "tokenizer_added_tokens"):
        for name in getattr(config, key):
            if not name or re.search(r"[>\]][,; ] *[<\[]", name):
                raise InputError(f'{key}: {brief(name)!r} is not one token. Write \'{key}=["<|a|>", "<|b|>"]\'.')
            if _asked_for(config).count(name) > 1:
                raise InputError(f"{key}: {name} is asked for twice. Keep one.")


def _role(config: Config, role: str, names: Sequence[str]) -> str | None:
    """Returns the one of these added tokens that a job will take for its BOS or its EOS, by its usual name."""
    found = [name for name in names if name in USUAL_NAMES[role]]
    if len(found) > 1 and getattr(config, f"{role}_token_id") is None:
        raise InputError(
            f"{found[0]} and {found[1]} are both usual names of {role.upper()}, so a job could not tell which is. "
            "Remove one from tokenizer_special_tokens."
        )
    return found[0] if found else None


def _open_sources(config: Config, path: Path) -> list[SampledSource]:
    if not config.reads_documents:
        raise InputError(
            f"train_tokenizer needs text, and dataset_type={config.dataset_type} has none. Set dataset_type=grain, "
            "with grain_train_files and grain_file_type."
        )
    if problem := missing_training_files(config):
        raise InputError(problem)
    if other := [name for name in tokenizer_files.COMPANIONS if access.exists(path.parent / name)]:
        raise InputError(
            f"{path.parent / other[0]} belongs to another tokenizer, and would be read with this one. Give a "
            "tokenizer_path in another folder."
        )
    _check_outside_the_data(config, path)
    return sample.open_sources(config)


def _check_outside_the_data(config: Config, path: Path) -> None:
    """Refuses to write into a folder that stands for all of its files, as the job would train on the tokenizer."""
    with quietly():
        listed = entries(config, "train", with_unused=True)
    for name in (name for entry in listed for name in globs.patterns_in(entry.patterns)):
        if not access.is_remote(path) and "://" not in name and user_path(name).resolve() in path.resolve().parents:
            raise InputError(
                f"tokenizer_path={config.tokenizer_path} is in the folder {name}, so the job would train on it as a "
                "document. Give a tokenizer_path outside that folder."
            )


def _trained(config: Config, sources: list[SampledSource]) -> Tokenizer:
    """Returns a new tokenizer. It has an EOS, and a BOS if add_bos asks for one."""
    asked = {role: _role(config, role, _asked_for(config)) for role in DEFAULT_NAMES}
    lacking = [role for role, name in asked.items() if not name and (role == "eos" or config.add_bos)]
    special = [*(DEFAULT_NAMES[role] for role in lacking), *config.tokenizer_special_tokens]
    ordinary = config.tokenizer_added_tokens
    added = len(special) + len(ordinary)
    if config.vocab_size < bpe.BYTES + added:
        raise InputError(
            f"vocab_size={config.vocab_size} is less than the {bpe.BYTES} bytes and the {added} added token(s). Set it "
            f"to {bpe.BYTES + added} or more."
        )
    for key in ("bos_token_id", "eos_token_id"):
        if getattr(config, key) is not None:
            raise InputError(f"{key}={getattr(config, key)} is an id of another tokenizer. Set {key}=auto.")
    bpe.add_tokens(bpe.trained([], bpe.BYTES), special, ordinary)  # A bad spelling is refused before the long part.

    texts = list(sample.pieces(config, sources, config.tokenizer_sample_bytes))
    tokenizer = bpe.trained(texts, config.vocab_size - added, show_progress=sys.stdout.isatty())
    if (learned := _size(tokenizer)) < config.vocab_size - added:
        more = "Add text" if all(source.is_read_through for source in sources) else "Raise tokenizer_sample_bytes"
        warn(
            f"the text gives only {learned + added:,} of vocab_size={config.vocab_size} tokens, as each of its words "
            f"is one token by then. The other ids stay unused. {more}, or lower vocab_size."
        )
    bpe.add_tokens(tokenizer, special, ordinary)
    if config.add_bos:
        bpe.begin_texts_with(tokenizer, asked["bos"] or DEFAULT_NAMES["bos"])
    return tokenizer


def _extended(config: Config, given: Settings, path: Path) -> tuple[Tokenizer, dict[str, bytes]]:
    """Returns the base tokenizer with the new tokens, and the files that must lie beside it, by name."""
    base = config.base_tokenizer_path
    definition = hub.read_json(hub.tokenizer_file(base, "base_tokenizer_path")[0])
    try:
        tokenizer = Tokenizer.from_str(json.dumps(definition))
    except Exception as error:  # The library raises nothing more specific.
        raise InputError(f"base_tokenizer_path={base} is not a Hugging Face tokenizer ({brief(error)}).") from error
    before = _size(tokenizer)
    if not (new := [name for name in _asked_for(config) if name not in _added(tokenizer)]):
        raise InputError(
            f"There is nothing to add to base_tokenizer_path={base}. List new tokens in tokenizer_special_tokens or "
            "tokenizer_added_tokens."
        )
    bpe.add_tokens(tokenizer, config.tokenizer_special_tokens, config.tokenizer_added_tokens)
    size = _size(tokenizer)
    if size > config.vocab_size and ("vocab_size" in given or "model_name" in given):
        raise InputError(
            f"With {len(new)} more than its {before:,} tokens, {base} does not fit in vocab_size={config.vocab_size}. "
            f"Set vocab_size to {size} or more. {MORE_ROWS}"
        )
    companions = tokenizer_files.copied(config.updated({"tokenizer_path": base}))
    del companions[DEFINITION]
    present = [name for name in tokenizer_files.COMPANIONS if access.exists(path.parent / name)]
    if present or (companions and access.children(path.parent)):
        raise InputError(
            f"A tokenizer shares its folder with files such as {[*present, *companions][0]}, which hold its settings. "
            f"Give a tokenizer_path in a new folder, and not in {path.parent}/."
        )
    if SETTINGS in companions:
        companions[SETTINGS] = _with_added_tokens(companions[SETTINGS], tokenizer)
    else:
        for role in (role for role, names in USUAL_NAMES.items() if set(names) & set(new)):
            _role(config, role, _added(tokenizer))
    return tokenizer, companions


def _with_added_tokens(settings: bytes, tokenizer: Tokenizer) -> bytes:
    """Updates the list of added tokens in a tokenizer_config.json, which transformers prefers to the tokenizer's."""
    try:
        fields = dict(json.loads(settings))
    except (ValueError, TypeError) as error:
        raise InputError(f"The {SETTINGS} of base_tokenizer_path is no JSON object. Mend or remove it.") from error
    if "added_tokens_decoder" not in fields:
        return settings
    listed = {str(token.pop("id")): token for token in json.loads(tokenizer.to_str())["added_tokens"]}
    return json.dumps(fields | {"added_tokens_decoder": listed}, indent=2, ensure_ascii=False).encode()


def _added(tokenizer: Tokenizer) -> list[str]:
    return [token.content for _, token in sorted(tokenizer.get_added_tokens_decoder().items())]


def _size(tokenizer: Tokenizer) -> int:
    return max(tokenizer.get_vocab().values(), default=-1) + 1


def _compression(tokenizer: Tokenizer, sources: list[SampledSource]) -> list[str]:
    """Returns a table of each source's part of the sample, and its bytes a token on the start of that part."""
    total, table = sum(source.bytes for source in sources), [["Source", "Sampled bytes", "Share", "Bytes a token"]]
    for source in sources:
        texts = source.first_pieces
        tokens = sum(len(each.ids) for each in tokenizer.encode_batch_fast(texts, add_special_tokens=False))
        ratio = f"{sum(len(text.encode()) for text in texts) / tokens:.2f}" if tokens else "not sampled"
        table.append([source.name, f"{source.bytes:,}", f"{source.bytes / total:.1%}", ratio])
    return aligned(table)
