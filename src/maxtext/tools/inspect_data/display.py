"""Formats inspect_data's output: its table, its JSON, and a batch as text."""

import itertools
from typing import Any

from maxtext.configs.budget import described_batches
from maxtext.data.loader import Read
from maxtext.data.mixing.usage import OVERLONG
from maxtext.metrics.tables import aligned
from maxtext.resume.rewinds import in_force
from maxtext.tools.inspect_data.batches import decoder, printable, segments
from maxtext.tools.inspect_data.preview import Preview, Summary, shares

UNCOUNTED = "⟦{}⟧"  # Around tokens that are no targets.


def summary(preview: Preview, found: Summary) -> str:
    config, expected = preview.config, found.expected
    table = [["Source", "Documents", "Tokens", "Weight", "Share of tokens", "Epochs", "Limit"]]
    about, total = _about(not found.counted), sum(source.weights[0] for source in preview.sources)
    for source, size, share, epochs in zip(
        preview.sources, found.sizes, shares(expected), expected.epochs, strict=True
    ):
        tokens = f"{size.tokens:,.0f}" if size.error is None else f"~{size.tokens:,.0f} ±{size.error:.0%}"
        weights = " > ".join(f"{weight / total:.1%}" for weight in source.weights)
        items = f"{len(source):,}" if source.config.reads_documents else f"{len(source):,} sequences"
        table.append(
            [source.name, items, tokens, weights, f"{about}{share:.1%}", f"{about}{epochs:,.2f}", f"{source.epochs:,}"]
        )
    since = f" from step {first:,} on" if (first := preview.start.step) else ""
    lines = [
        f"{config.steps - first:,} steps of {preview.size:,} sequences of {config.max_target_length:,} tokens{since}, "
        f"on {preview.devices:,} device(s), in {preview.data.shards} stream(s). Weights count {config.mixture_unit}.",
        *([f"The batch has {described_batches(preview.batches)}."] if len(preview.batches) > 1 else []),
        "",
        *aligned(table),
        "",
        f"Padding: {about}{expected.padding:.1%}",
    ]
    if (last := expected.last_step) is not None:
        ending = preview.sources[expected.ending].name
        lines.append(
            f"The data lasts to step {_about(not found.end_counted)}{last:,}, when {ending} reaches its limit."
        )
    for rewind in in_force(preview.rewinds):
        lines.append(f"A rewind skips {rewind.batches:,} batch(es) before step {rewind.step:,}, as {rewind.reason}.")
    if skipped := len(preview.sources.bad_records.problems):
        lines.append(f"Bad records skipped so far: {skipped:,}")
    for source, size in zip(preview.sources, found.sizes, strict=True):
        if source.document_split:
            lines.append(f"Documents held out of {source.name}: {_about(size.error is not None)}{size.held_out:,}")
        cuts = size.cuts
        if cuts.shortened or cuts.skipped:
            lines.append(
                f"Conversations too long in an epoch of {source.name}: {_about(cuts.sampled)}{cuts.shortened:,} "
                f"shortened to whole turns, {_about(cuts.sampled)}{cuts.skipped:,} skipped"
            )
    if any("~" in line for line in lines[2:]):
        lines.append("~ is estimated from a sample, and ± is one standard error.")
    return "\n".join(lines)


def as_json(preview: Preview, found: Summary) -> dict[str, Any]:
    expected = found.expected
    by_name = {
        source.name: {
            "token_share": share,
            "epochs": float(epochs),
            "num_epoch": source.epochs,
            "documents": len(source),
            "tokens": round(size.tokens),
            "sampled": size.error is not None,
        }
        | (dict(zip(OVERLONG, (size.cuts.shortened, size.cuts.skipped), strict=True)) if source.template else {})
        | ({"held_out_documents": size.held_out} if source.document_split else {})
        for source, size, share, epochs in zip(
            preview.sources, found.sizes, shares(expected), expected.epochs, strict=True
        )
    }
    return {
        "padding": expected.padding,
        "last_step": expected.last_step,
        "runs_out": expected.last_step is not None and expected.last_step + 1 < preview.config.steps,
        "estimated": not found.counted,
        "first_step": preview.start.step,
        "global_batch": preview.size,
        "global_batch_from_step": preview.batches,
        "document_streams": preview.data.shards,
        "bad_records": len(preview.sources.bad_records.problems),
        "skip_batches": preview.config.skip_batches,
        "sources": by_name,
    }


def batch(preview: Preview, step: int, read: Read) -> str:
    """Returns a batch as text. Each piece of a document has a line that says where it is from, and then its text."""
    config, arrays, decode = preview.config, read.batch, decoder(preview.data)
    lines = ["", f"Step {step:,}. {UNCOUNTED.format('These')} tokens are read, but are no targets."]
    for sequence in range(len(read.pieces)):
        padding = config.max_target_length - arrays.padding_mask[sequence].sum()
        lines += ["", f"=== Sequence {sequence}: {padding:,} tokens of padding"]
        for number, (piece, inside) in enumerate(segments(read, sequence), start=1):
            assert piece
            source = preview.sources[piece.source]
            part = f", from token {piece.start:,} of {piece.total + 1:,}" if piece.size < piece.total else ""
            lines.append(f"--- {source.name}: {source.place(piece.item)}{part}")
            ids = arrays.inputs[sequence, inside].tolist()
            counted = [False, *arrays.loss_mask[sequence, inside].tolist()]
            if piece.tokens is not None:  # In a sequence of a token file, the last target starts the next piece.
                ids.append(int(arrays.targets[sequence, inside[-1]]))
            counted[0] = piece.tokens is None and number > 1 and bool(arrays.loss_mask[sequence, inside[0] - 1])
            runs = itertools.groupby(zip(ids, counted, strict=False), key=lambda pair: pair[1])
            texts = [(is_target, decode([id for id, _ in run])) for is_target, run in runs]
            lines.append("".join(text if is_target else UNCOUNTED.format(text) for is_target, text in texts))
    return printable("\n".join(lines))


def _about(is_estimate: bool) -> str:
    return "~" if is_estimate else ""
