"""Lists the data sources that a config names, with their own settings and their weights in each phase."""

from typing import Any, NamedTuple

from maxtext.configs.data_settings import normalized_shares, shares
from maxtext.configs.fields import parsed
from maxtext.configs.files import Setting
from maxtext.configs.schema import Data, Split
from maxtext.errors import InputError, brief, note, suggestion
from maxtext.storage import hub
from maxtext.storage.paths import user_path

# The keys that a source in a mixture's JSON can have for itself.
OWN_KEYS = (
    "num_epoch",
    "grain_file_type",
    "train_data_columns",
    "tokenize_train_data",
    "use_sft",
    "dataset_type",
    "olmo_token_dtype",
    "olmo_label_mask_files",
)


class Entry(NamedTuple):
    """One data source as the config describes it."""

    name: str
    patterns: str
    weights: tuple[int, ...]  # In billionths, for each phase.
    own: dict[str, Any]  # Its values of OWN_KEYS.


def entries(config: Data, split: Split, with_unused: bool = False) -> list[Entry]:
    """Returns the sources that any phase uses, or all of them. Held-out data is one source, as all of it is scored."""
    key = config.files_key(split)
    if split == "eval":
        if len(found := shares(key, getattr(config, key))) > 1:
            note(f"the weights in {key} are without effect: all held-out data is scored once")
        patterns = ",".join(share.patterns for share in found)
        return [Entry(patterns, patterns, (1,), {})]
    has_json = config.dataset_type == "grain" and config.grain_train_mixture_config_path
    listed, names = _entries_of_json(config) if has_json else _entries_of_key(config, key), set()
    for number, entry in enumerate(listed):
        listed[number] = entry._replace(name=f"{entry.name} ({number + 1})") if entry.name in names else entry
        names.add(entry.name)
    for phase in config.mixture_phases:
        if unknown := phase.weights.keys() - names:
            name = min(unknown)
            hint = suggestion(name, names) or f" The sources are {brief(', '.join(x.name for x in listed))}."
            raise InputError(f"mixture_phases names {name}, which is no source.{hint}")
        pairs = [(entry.name, repr(phase.weights.get(entry.name, 0))) for entry in listed]
        later = zip(listed, normalized_shares("A phase of mixture_phases", pairs, with_unused=True), strict=True)
        listed = [entry._replace(weights=(*entry.weights, share.weight)) for entry, share in later]
    return [entry for entry in listed if with_unused or any(entry.weights)]


def _entries_of_key(config: Data, key: str) -> list[Entry]:
    found, elsewhere = shares(key, getattr(config, key), with_unused=True), config.olmo_index_path or config.hf_path
    listed = [Entry(patterns or elsewhere, patterns, (weight,), {}) for patterns, weight in found]
    if config.reads_documents or not config.olmo_label_mask_files:
        return listed
    if len(masks := config.olmo_label_mask_files.split(";")) != len(listed):
        raise InputError(
            f"olmo_label_mask_files has {len(masks)} part(s) for {len(listed)} source(s). "
            "Separate them with semicolons, and leave the part of a source without masks empty."
        )
    return [x._replace(own={"olmo_label_mask_files": mask.strip()}) for x, mask in zip(listed, masks, strict=True)]


def _entries_of_json(config: Data) -> list[Entry]:
    path = user_path(config.grain_train_mixture_config_path)
    sources = hub.read_json(path)
    try:
        pairs = [(_patterns(source["path"]), str(source["weight"])) for source in sources.values()]
    except (KeyError, TypeError) as error:
        raise InputError(
            f'{path} must hold entries of the form "web": {{"path": "web/*", "weight": 0.7}}. A path can be a list.'
        ) from error
    for name, (patterns, _) in zip(sources, pairs, strict=True):
        if not patterns.strip() or type(sources[name]["weight"]) not in (int, float, str):
            raise InputError(f"{name} in {path} needs a path that names files, and a number as its weight.")
    listed = []
    for (name, source), share in zip(
        sources.items(), normalized_shares(str(path), pairs, with_unused=True), strict=True
    ):
        origin = f"for {name} in {path}"
        for key in sorted(source.keys() - {"path", "weight", *OWN_KEYS}):
            hint = suggestion(key, OWN_KEYS) or f" A source can have {', '.join(OWN_KEYS)}."
            note(f"{brief(key, 80)} {origin} is without effect.{hint}")
        own = {key: parsed(Data, key, Setting(source[key], origin)) for key in OWN_KEYS if key in source}
        _check_own(own, config.updated(own), origin)
        listed.append(Entry(name, share.patterns, (share.weight,), {"olmo_label_mask_files": ""} | own))
    return listed


def _check_own(own: dict[str, Any], config: Data, origin: str) -> None:
    """Checks a source's `own` settings, which `config` includes, as the checks of the run's config miss them."""
    if config.dataset_type not in ("grain", "olmo_grain"):
        raise InputError(f"dataset_type {origin} must be grain, or olmo_grain for token files.")
    if config.reads_documents and (keys := [key for key in own if key.startswith("olmo_")]):
        raise InputError(f'{keys[0]} {origin} is for token files. Add "dataset_type": "olmo_grain".')
    if config.reads_documents and config.grain_file_type.lower() == "text" and not config.tokenize_train_data:
        raise InputError(
            f"tokenize_train_data=false {origin} needs a format with token ids, and grain_file_type=text has none."
        )
    if len(own.get("train_data_columns", ())) > 1 and not config.use_sft:
        raise InputError(
            f"train_data_columns {origin} has two fields, as only a prompt and a completion may. "
            'Name one, or add "use_sft": true.'
        )


def _patterns(path: Any) -> str:
    """Returns a path or a list of paths as comma-separated patterns. Anything else raises TypeError."""
    return ",".join(path if isinstance(path, list) else [path])
