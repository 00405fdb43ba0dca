"""Finds a run's tokenizer, and gives the files that transformers loads it from."""

import tempfile
from dataclasses import replace
from pathlib import Path

from maxtext.checkpoint import hf_tokenizer, origin
from maxtext.checkpoint.hf_tokenizer import Specials
from maxtext.checkpoint.manifest import Checkpoint
from maxtext.data.tokenizers import Tokenizer
from maxtext.errors import InputError, note
from maxtext.exporting.conversion import converted


def exported(saved: Checkpoint, kept: origin.Files, moved: str | None) -> tuple[Specials, dict[str, bytes]]:
    """`kept` are the checkpoint's own files, and `moved` is the option --tokenizer."""
    own = saved.config.tokenizer_type == "huggingface" or not saved.data.get("the tokenizer")
    if moved or origin.TOKENIZER not in kept or not own:
        return _opened(saved, moved)
    with tempfile.TemporaryDirectory() as folder:
        for name in kept.keys() - {origin.CONFIG}:
            Path(folder, name).write_bytes(kept[name])
        config = saved.config.model_copy(update={"tokenizer_type": "huggingface", "tokenizer_path": folder})
        return _opened(replace(saved, config=config), None)


def check_class(forced: str, files: dict[str, bytes]) -> None:
    """`forced` is the class that AutoTokenizer always takes for the model, if there is one."""
    if forced and origin.TOKENIZER in files and forced.encode() not in files.get("tokenizer_config.json", b""):
        note(
            f"for this class of model, AutoTokenizer splits text as {forced} does, whatever the files say. "
            "PreTrainedTokenizerFast.from_pretrained gives the ids of training"
        )


def _opened(saved: Checkpoint, moved: str | None) -> tuple[Specials, dict[str, bytes]]:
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
        ours = Tokenizer(config, quiet=True)
        specials = _specials(ours, config.bos_token_id, used, config.tokenizer_type != "huggingface")
        return specials, hf_tokenizer.files(config, specials, converted(ours))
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
