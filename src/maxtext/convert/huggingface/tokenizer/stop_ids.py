"""Puts the tokens that ended a run's documents and turns among the ids at which its export stops."""

import json
from typing import Any

from maxtext.checkpoint import origin
from maxtext.convert.huggingface.tokenizer.files import Specials
from maxtext.errors import warn


def in_config(fields: dict[str, Any], specials: Specials) -> dict[str, Any]:
    """Returns the special ids for config.json. The source's stay."""
    return {
        "bos_token_id": fields.get("bos_token_id", specials.bos),
        "eos_token_id": _with_ids(fields.get("eos_token_id"), [specials.eos, *specials.turn_ends]),
        "pad_token_id": fields.get("pad_token_id"),
    }


def generation_config(source: bytes | None, fields: dict[str, Any], specials: Specials) -> origin.Files:
    """Returns the source's file with those ids, or a new one for a chat model. `fields` are the export's config."""
    if source is None and not specials.turn_ends:
        return {}
    try:
        theirs = dict(json.loads(source)) if source else {x: fields[x] for x in origin.IDS if fields[x] is not None}
    except (ValueError, TypeError):
        warn(f"the {origin.GENERATION} of the run's source is no JSON object, so the export leaves it out.")
        return generation_config(None, fields, specials)
    ends = theirs.get("eos_token_id")
    if ends is None:  # With this file, transformers does not fall back to config.json's.
        wanted = fields["eos_token_id"] if specials.turn_ends else None
    else:
        wanted = _with_ids(ends, [specials.eos, *specials.turn_ends])
    if source and wanted == ends:
        return {origin.GENERATION: source}
    return {origin.GENERATION: (json.dumps(theirs | {"eos_token_id": wanted}, indent=2) + "\n").encode()}


def _with_ids(ends: Any, more: list[int | None]) -> Any:
    """Adds the ids `more` to `ends`, which is an id, a list of ids or None, and keeps its form if it has them all."""
    listed = [token for token in (ends if isinstance(ends, list) else [ends]) if token is not None]
    if not (added := [token for token in dict.fromkeys(more) if token is not None and token not in listed]):
        return ends
    return [*listed, *added] if listed or len(added) > 1 else added[0]
