"""Builds the files from which transformers loads a run's tokenizer."""

from maxtext.checkpoint import origin
from maxtext.checkpoint.record import Record
from maxtext.configs.schema import Config
from maxtext.convert.huggingface.tokenizer import chat
from maxtext.convert.huggingface.tokenizer import files as tokenizer_files
from maxtext.convert.huggingface.tokenizer.conversion import converted
from maxtext.convert.huggingface.tokenizer.files import SETTINGS, Specials
from maxtext.data import cursors
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError, note
from maxtext.resume import tokenization

FIX = "Give the run's tokenizer as --tokenizer PATH, or --tokenizer none."


def exported(run: Record, moved: str | None) -> tuple[Specials, dict[str, bytes]]:
    """Returns the run's special tokens, and its tokenizer's files by name.

    `moved` is the value of --tokenizer. A run on token files or synthetic data may have no tokenizer.
    """
    config, trained = run.config, tokenization.trained_with(run)
    if trained and trained.added:  # Prepared shards have the BOS and EOS of prepare_data, whatever the run's keys say.
        config = _with_added(config, *trained.added)
    specials = Specials(config.bos_token_id, config.eos_token_id)
    chats = cursors.TEMPLATE in run.saved.data
    if moved == "none":
        return specials._replace(turn_ends=_turn_ends_if_known(run, config) if chats else ()), {}
    if moved:  # For a run that had no tokenizer file, it is a Hugging Face one.
        kind = config.tokenizer_type if config.tokenizer_path and config.tokenizer_type != "bytes" else "huggingface"
        config = config.updated({"tokenizer_path": moved, "tokenizer_type": kind})
    try:
        if config.tokenizer_type != "bytes" and not config.tokenizer_path:
            raise InputError("This run has no tokenizer_path.")
        ours = Tokenizer(config, quiet=True)
        bos = ours.vocabulary.bos if config.bos_token_id is None else config.bos_token_id
        specials = Specials(bos, ours.eos, adds_bos=bool(len(ours.prefix)))
        files = tokenizer_files.build(config, specials, converted(ours))
    except InputError as error:
        if "the tokenizer" in run.saved.data or moved:
            raise InputError(f"{error} {FIX}") from error
        note(f"no tokenizer is exported. {error} --tokenizer PATH adds one")
        return specials, {}
    if trained and not trained.agrees_with(ours.vocabulary):
        name = moved or config.tokenizer_path or "bytes"
        raise InputError(f"{run.saved.path} was trained with another tokenizer than {name}. {FIX}")
    if chats:  # A template writes its own BOS.
        if config.tokenizer_type == "bytes":
            spellings = {token: name for name, token in ours.vocabulary.specials.items()}
            files = tokenizer_files.of_bytes_in_chat(config, specials, spellings)
        return _with_chat(run, config, specials, files, bool(moved))
    if config.tokenizer_type != "huggingface":
        return specials, files
    if trained and trained.added and specials.adds_bos != ours.vocabulary.adds_bos:
        return specials, tokenizer_files.with_own_bos(files, specials)
    return specials, files


def check_class(forced: str, files: dict[str, bytes]) -> None:
    """Prints a note if `forced`, the class that AutoTokenizer always takes for the model, is not the files' class."""
    if forced and origin.TOKENIZER in files and forced.encode() not in files.get(SETTINGS, b""):
        note(
            f"for this class of model, AutoTokenizer splits text as {forced} does, whatever the files say. "
            "PreTrainedTokenizerFast.from_pretrained gives the ids of training"
        )


def _with_added(config: Config, prefix: list[int], suffix: list[int]) -> Config:
    ids = {key: added[0] for key, added in (("bos_token_id", prefix), ("eos_token_id", suffix)) if added}
    return config.updated({"add_bos": bool(prefix), "add_eos": bool(suffix)} | ids)


def _with_chat(
    run: Record, config: Config, specials: Specials, files: origin.Files, moved: bool
) -> tuple[Specials, origin.Files]:
    try:
        trained = chat.of_training(run, config)
    except InputError as error:
        raise InputError(f"{error} The export needs the run's chat template there, or --tokenizer none.") from error
    # Under chat_version=1, a template for tools was not used.
    replaced = moved or config.chat_template or config.chat_template_path or config.chat_version == 1
    return specials._replace(turn_ends=tuple(trained.stop_ids)), chat.with_template(files, trained, bool(replaced))


def _turn_ends_if_known(run: Record, config: Config) -> tuple[int, ...]:
    try:
        return tuple(chat.of_training(run, config).stop_ids)
    except InputError as error:
        note(f"the tokens that end the model's turns are not known, and not among its stop ids. {error}")
        return ()
