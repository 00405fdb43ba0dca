"""inspect_data's table, its JSON, and a batch as text."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from maxtext.data.loader import Read
from maxtext.data.mixing.usage import OVERLONG
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.metrics.tables import aligned
from maxtext.tools.inspect_data.preview import Preview, Summary, shares

UNCOUNTED = "⟦{}⟧"  # Around tokens that are no targets.


def summary(preview: Preview, found: Summary) -> str:
    config, expected = preview.config, found.expected
    rows = [["Source", "Documents", "Tokens", "Weight", "Share of tokens", "Epochs", "Limit"]]
    about, total = "~" * (not found.counted), sum(supply.weights[0] for supply in preview.supplies)
    for supply, size, share, epochs in zip(
        preview.supplies, found.sizes, shares(expected), expected.epochs, strict=True
    ):
        tokens = f"{size.tokens:,.0f}" if size.error is None else f"~{size.tokens:,.0f} ±{size.error:.0%}"
        weights = " > ".join(f"{weight / total:.1%}" for weight in supply.weights)
        items = f"{len(supply):,}{' rows' * (not supply.config.reads_documents)}"
        rows.append(
            [supply.name, items, tokens, weights, f"{about}{share:.1%}", f"{about}{epochs:,.2f}", f"{supply.epochs:,}"]
        )
    since = f" from step {first:,} on" if (first := preview.start.step) else ""
    lines = [
        f"{config.steps - first:,} steps of {preview.size:,} rows of {config.max_target_length:,} tokens{since}, "
        f"on {preview.devices:,} device(s), in {preview.data.lanes} stream(s). Weights count {config.mixture_unit}.",
        "",
        *aligned(rows),
        "",
        f"Padding: {about}{expected.padding:.1%}",
    ]
    if (last := expected.last_step) is not None:
        ending = preview.supplies[expected.ending].name
        lines.append(
            f"The data lasts to step {'~' * (not found.end_counted)}{last:,}, when {ending} reaches its limit."
        )
    if skipped := len(preview.supplies.bad_records.problems):
        lines.append(f"Bad records skipped so far: {skipped:,}")
    for supply, (*_, cuts) in zip(preview.supplies, found.sizes, strict=True):
        if cuts.shortened or cuts.skipped:
            lines.append(
                f"Conversations too long in an epoch of {supply.name}: {'~' * cuts.sampled}{cuts.shortened:,} "
                f"shortened to whole turns, {'~' * cuts.sampled}{cuts.skipped:,} skipped"
            )
    if any("~" in line for line in lines[2:]):
        lines.append("~ is estimated from a sample, and ± is one standard error.")
    return "\n".join(lines)


def as_json(preview: Preview, found: Summary) -> dict[str, Any]:
    expected = found.expected
    sources = {
        supply.name: {
            "token_share": share,
            "epochs": float(epochs),
            "num_epoch": supply.epochs,
            "documents": len(supply),
            "tokens": round(size.tokens),
            "sampled": size.error is not None,
        }
        | (dict(zip(OVERLONG, (size.cuts.shortened, size.cuts.skipped), strict=True)) if supply.template else {})
        for supply, size, share, epochs in zip(
            preview.supplies, found.sizes, shares(expected), expected.epochs, strict=True
        )
    }
    return {
        "padding": expected.padding,
        "last_step": expected.last_step,
        "runs_out": expected.last_step is not None and expected.last_step + 1 < preview.config.steps,
        "estimated": not found.counted,
        "first_step": preview.start.step,
        "global_batch": preview.size,
        "document_streams": preview.data.lanes,
        "bad_records": len(preview.supplies.bad_records.problems),
        "sources": sources,
    }


def batch(preview: Preview, step: int, read: Read) -> str:
    """Each piece of a document has a line that says where it is from, and then its text."""
    config, arrays, decode = preview.config, read.batch, _decoder(preview)
    lines = ["", f"Step {step:,}. {UNCOUNTED.format('These')} tokens are read, but are no targets."]
    for row, pieces in enumerate(read.pieces):
        lines += ["", f"=== Row {row}: {config.max_target_length - arrays.padding_mask[row].sum():,} tokens of padding"]
        segments = arrays.segments[row] if arrays.segments is not None else arrays.padding_mask[row].astype(int)
        for number in range(1, segments.max() + 1):
            piece, inside = pieces[min(number, len(pieces)) - 1], np.flatnonzero(segments == number)
            supply = preview.supplies[piece.source]
            part = f", from token {piece.start:,} of {piece.total + 1:,}" if piece.size < piece.total else ""
            lines.append(f"--- {supply.name}: {supply.place(piece.item)}{part}")
            ids, counted = arrays.inputs[row, inside].tolist(), [False, *arrays.loss_mask[row, inside].tolist()]
            if piece.tokens is not None:  # In a row of a token file, the last target starts the next piece.
                ids.append(int(arrays.targets[row, inside[-1]]))
            counted[0] = piece.tokens is None and number > 1 and bool(arrays.loss_mask[row, inside[0] - 1])
            runs = itertools.groupby(zip(ids, counted, strict=False), key=lambda pair: pair[1])
            texts = [(is_target, decode([id for id, _ in run])) for is_target, run in runs]
            lines.append("".join(text if is_target else UNCOUNTED.format(text) for is_target, text in texts))
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], "\n".join(lines))


def _decoder(preview: Preview) -> Callable[[Sequence[int]], str]:
    """Token files are shown as ids, unless the config has a tokenizer."""
    config, tokenizer = preview.config, preview.supplies.tokenizer
    if not tokenizer and (config.tokenizer_type == "bytes" or config.tokenizer_path):
        tokenizer = Tokenizer(config, quiet=True)
    if not tokenizer:
        return lambda ids: "".join(f" {id}" for id in ids)
    vocabulary = tokenizer.vocabulary
    names = {id: name for name, id in vocabulary.specials.items()}

    def decode(ids: Sequence[int]) -> str:
        runs = ((special, [*run]) for special, run in itertools.groupby(ids, key=names.__contains__))
        return "".join(
            "".join(map(names.__getitem__, run)) if special else vocabulary.decode(run) for special, run in runs
        )

    return decode
