"""Checks that a job's tokenizer, its prepared shards and its weights give each id one meaning. No JAX is loaded."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from maxtext.checkpoint import origin, record
from maxtext.checkpoint.frozen import FrozenSource, check_model_name, frozen_sources
from maxtext.checkpoint.record import Record, StartingPoint
from maxtext.configs.data_checks import tokenizer_problem
from maxtext.configs.schema import Config
from maxtext.data.tokenization import prepared
from maxtext.data.tokenization.vocabularies import Vocabulary, open_vocabulary, same_ids
from maxtext.errors import CommandError, Damaged, InputError, note, warn
from maxtext.storage import access, hub
from maxtext.storage.paths import user_path

MOST_PADDED_SHARE = 1 / 16  # Padding 32,001 ids to a multiple of 1,024 adds 2%.
MORE_ROWS = (
    "To give trained weights more rows, export them, call resize_token_embeddings in transformers, and name the saved "
    "folder in load_parameters_path."
)


class TrainingTokenizer(NamedTuple):
    """Identifies the tokenizer that some weights were trained with."""

    weights: str
    fingerprint: str  # Of a `Tokenizer`, or of its vocabulary alone.
    settings: Config  # These settings open it, unless its file has moved or changed.

    def agrees_with(self, vocabulary: Vocabulary) -> bool:
        """Returns whether `vocabulary` comes from the same file, or from another that gives the same ids."""
        if vocabulary.fingerprint == _vocabulary_fingerprint(self.fingerprint):
            return True
        theirs = try_open(self.settings)
        return bool(
            theirs and theirs.fingerprint == _vocabulary_fingerprint(self.fingerprint) and same_ids(theirs, vocabulary)
        )

    @property
    def added(self) -> tuple[list[int], list[int]] | None:
        """Returns the ids that training put before and after each document."""
        found = re.search(r"with (\[\d*\]) and (\[\d*\])", self.fingerprint)
        return (json.loads(found[1]), json.loads(found[2])) if found else None


def trained_with(run: Record) -> TrainingTokenizer | None:
    """Returns a run's tokenizer, or None if nothing identifies it, as with another program's token files."""
    fingerprint = run.tokenizer
    if not fingerprint and not run.saved.records_tokenizer:
        files = (user_path(file[0]) for source in run.saved.sources or () for file in source["files"])
        with _best_effort():
            fingerprint = next(iter(prepared.tokenizers(files).values()), "")
    return TrainingTokenizer(str(run.saved.path), fingerprint, run.config) if fingerprint else None


def check_reading(config: Config, source: str, generates: bool = False) -> None:
    """Refuses to score or sample the weights at `source` with the ids of another tokenizer."""
    shards = {} if generates else prepared.in_evaluation(config)
    tokenizes = generates or config.has_named_evals or (config.has_held_out and config.tokenizes("eval"))
    tokenizes = tokenizes or (config.holds_out_documents and config.tokenizes("train"))
    if tokenizes or shards or config.dataset_type == "tfds":
        run = None if record.is_hugging_face(source) else record.of_weights(source)
        _check(config, shards, trained_with(run) if run else _of_hugging_face(config, source), uses_own=tokenizes)


def check_training(config: Config, start: StartingPoint) -> None:
    """Refuses shards or weights that come from another tokenizer than the job's."""
    if config.dataset_type == "synthetic" and not config.has_named_evals:
        return
    trained = None
    with suppress(Damaged):  # Loading the checkpoint reports that.
        trained = trained_with(Record(start.saved)) if start.saved else None
    if start.kind == "load_parameters_path" and (theirs := _of_hugging_face(config, start.source)):
        ours = try_open(config)
        if ours and not theirs.agrees_with(ours):  # Naming a tokenizer is how a published model gets a new one.
            warn(f"{start.source} has another tokenizer than {_name(config)}, so its embeddings must be learned anew.")
        else:
            trained = theirs
    _check_added_tokens(config, start, trained)
    shards = prepared.in_training(config) | prepared.in_evaluation(config)
    if began_mismatched(config, start):
        warn(f"this run's shards were not made by {_name(config)}. Give eval and export the tokenizer that made them.")
    elif shards or trained:
        _check(config, shards, trained)


def check_frozen_models(config: Config, start: StartingPoint) -> None:
    """Refuses a frozen model, such as a teacher, that is misnamed, or for which the job's ids have other meanings."""
    for source in frozen_sources(config):
        check_model_name(config, source)
        _check_frozen(config, start, source)


def _check_frozen(config: Config, start: StartingPoint, source: FrozenSource) -> None:
    if config.dataset_type == "synthetic":
        _check_teachers_size(config, source)
        return
    theirs, ours = _of_weights(config, source.path), try_open(config)
    shards = {*map(_vocabulary_fingerprint, prepared.in_training(config).values())}
    if not ours and (student := _of_start(config, start)):
        ours = try_open(student.settings)
    if theirs and not (theirs.agrees_with(ours) if ours else shards <= {_vocabulary_fingerprint(theirs.fingerprint)}):
        raise InputError(
            f"{source} was trained with another tokenizer than this job's, so its ids mean other tokens. Use its "
            "tokenizer in tokenizer_type and tokenizer_path, or a model that has the job's."
        )
    size, known = source.config.vocab_size, bool(theirs and (ours or shards))
    needed = min(ours.size, config.vocab_size) if ours else config.vocab_size
    if size < needed:
        raise InputError(
            f"{source} has {size} ids, and this job has {needed}. They need one vocabulary: use its tokenizer and "
            "vocab_size, or another model. If the rest is padding, name the tokenizer in tokenizer_path."
        )
    if not known:
        if size > config.vocab_size:
            _check_teachers_size(config, source)
        lacking = "this job names" if theirs else f"{source} records"
        note(f"{lacking} no tokenizer, so nothing checks that both models give each id the same meaning")


def _check_teachers_size(config: Config, source: FrozenSource) -> None:
    """Refuses a teacher that padding cannot explain, where no tokenizer tells whether its vocabulary is the job's."""
    size = source.config.vocab_size
    if config.distill_teacher_path and abs(size - config.vocab_size) > MOST_PADDED_SHARE * config.vocab_size:
        raise InputError(
            f"{source} has {size} ids, and this model has vocab_size={config.vocab_size}. They need one vocabulary: "
            "use its tokenizer and vocab_size, or another model."
        )


def _of_weights(config: Config, source: str) -> TrainingTokenizer | None:
    """Returns the tokenizer that comes with any kind of weights, even if they were trained on token files."""
    run = None if record.is_hugging_face(source) else record.of_weights(source)
    if not run:
        return _of_hugging_face(config, source)
    copy = vocabulary_in(config, run.files)
    return trained_with(run) or (TrainingTokenizer(source, copy.fingerprint, run.config) if copy else None)


def _of_start(config: Config, start: StartingPoint) -> TrainingTokenizer | None:
    with suppress(Damaged):  # Loading the checkpoint reports that.
        return _of_weights(config, str(start.path or start.source)) if start.source else None
    return None


def _check(config: Config, shards: dict[Path, str], trained: TrainingTokenizer | None, uses_own: bool = True) -> None:
    ours = try_open(config) if uses_own else None
    agrees = bool(ours and trained and trained.agrees_with(ours))
    if ours and trained and not agrees and not config.allow_tokenizer_change:
        raise InputError(
            f"{trained.weights} was trained with another tokenizer than {_name(config)}. Set tokenizer_type and "
            "tokenizer_path to that one, or add allow_tokenizer_change=true if the change is meant."
        )
    known = {ours.fingerprint: _name(config)} if ours else {}
    if trained and (agrees or not (ours or config.allow_tokenizer_change)):
        known[_vocabulary_fingerprint(trained.fingerprint)] = f"that of {trained.weights}"
    for path, fingerprint in shards.items():
        known = known or {_vocabulary_fingerprint(fingerprint): f"that of {path}"}
        if _vocabulary_fingerprint(fingerprint) not in known:
            raise InputError(
                f"The shards of {path} were made with another tokenizer than {next(iter(known.values()))}. Set "
                "tokenizer_type and tokenizer_path to the one that made them, or run prepare_data again into a new "
                "prepared_data_dir."
            )


def _check_added_tokens(config: Config, start: StartingPoint, trained: TrainingTokenizer | None) -> None:
    """Refuses a tokenizer that lacks tokens which the job lists, or that has gained more than its weights have rows."""
    listed = [*config.tokenizer_special_tokens, *config.tokenizer_added_tokens]
    rows = start.saved.config.vocab_size if start.saved else config.vocab_size
    if not (listed or rows < config.vocab_size) or not (ours := try_open(config)):
        return
    if lacking := [name for name in listed if name not in ours.specials]:
        raise InputError(
            f"{_name(config)} lacks {lacking[0]} of tokenizer_special_tokens or tokenizer_added_tokens. To add it, "
            "run train_tokenizer with that tokenizer as base_tokenizer_path, and with a new tokenizer_path."
        )
    if trained and rows < ours.size <= config.vocab_size and trained.agrees_with(ours):
        raise InputError(
            f"{trained.weights} has vocab_size={rows}, and {_name(config)} has grown to {ours.size} tokens. {MORE_ROWS}"
        )


def began_mismatched(config: Config, start: StartingPoint) -> bool:
    """Returns whether this resumes an old run whose shards were never checked, and do not match its tokenizer."""
    saved = start.saved
    if start.kind != "own" or not saved or saved.records_tokenizer:
        return False
    if (saved.config.tokenizer_type, saved.config.tokenizer_path) != (config.tokenizer_type, config.tokenizer_path):
        return False
    shards = prepared.in_training(config) | prepared.in_evaluation(config)
    made_by = set(map(_vocabulary_fingerprint, shards.values()))
    ours = try_open(config) if made_by else None
    return len(made_by | ({ours.fingerprint} if ours else set())) > 1


def _of_hugging_face(config: Config, source: str) -> TrainingTokenizer | None:
    """Returns the tokenizer of a Hugging Face model or of a plain export, if it has one."""
    if not record.is_export(source):
        return None
    path = hub.absolute(source)
    settings = config.updated({"tokenizer_type": "huggingface", "tokenizer_path": path})
    theirs = try_open(settings)
    return TrainingTokenizer(source, theirs.fingerprint, settings) if theirs else None


def vocabulary_in(config: Config, files: origin.Files) -> Vocabulary | None:
    """Opens the vocabulary among a checkpoint's origin files, if they have one."""
    for kind, name in origin.TOKENIZERS.items():
        if name in files:
            with tempfile.TemporaryDirectory() as folder:
                for each in origin.without_templates(files).keys() - {origin.CONFIG}:
                    Path(folder, each).write_bytes(files[each])
                return try_open(config.updated({"tokenizer_type": kind, "tokenizer_path": f"{folder}/{name}"}))
    return None


def try_open(config: Config) -> Vocabulary | None:
    """Opens the job's vocabulary, or returns None. A job that needs it reports the failure when it reads text."""
    if not tokenizer_problem(config):
        worth_retrying = config.tokenizes("train") or is_local(config)
        with suppress(InputError) if worth_retrying else _best_effort():
            return open_vocabulary(config)
    return None


@contextmanager
def _best_effort() -> Iterator[None]:
    """Gives up at once on a file that the job can do without, as a cluster may not reach the hub."""
    with access.without_retries(), suppress(CommandError):
        yield


def is_local(config: Config) -> bool:
    """Returns whether the job names a tokenizer that needs no download."""
    path = config.tokenizer_path
    on_disk = path and not path.startswith(hub.PREFIX) and access.exists(user_path(path))
    return config.tokenizer_type == "bytes" or bool(on_disk)


def _vocabulary_fingerprint(fingerprint: str) -> str:
    """Returns a tokenizer's fingerprint without BOS, EOS and other settings that change no id's meaning."""
    return fingerprint.partition(",")[0]


def _name(config: Config) -> str:
    return "tokenizer_type=bytes" if config.tokenizer_type == "bytes" else f"tokenizer_path={config.tokenizer_path}"
