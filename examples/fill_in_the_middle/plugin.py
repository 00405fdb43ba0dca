"""A document transform: fill-in-the-middle (arXiv 2207.14255), which moves a random span to the end of a document.

The cuts fall between tokens, and the document's own EOS ends the middle.
"""

import numpy as np
import pydantic

from maxtext import plugins


class Options(pydantic.BaseModel):
    fim_rate: float = pydantic.Field(0.5, ge=0, le=1)  # The share of documents that are rearranged.
    fim_spm_rate: float = pydantic.Field(0.5, ge=0, le=1)  # The share of those that have the suffix first.
    # The sentinels: ids below vocab_size that no text has.
    fim_prefix_id: int = pydantic.Field(ge=0)
    fim_suffix_id: int = pydantic.Field(ge=0)
    fim_middle_id: int = pydantic.Field(ge=0)


@plugins.document_transform("fill_in_the_middle", Options)
def fill_in_the_middle(ids, random, options, config, tokenizer):
    """Returns the ids unchanged, or in the order prefix-suffix-middle (PSM) or suffix-prefix-middle (SPM)."""
    if random.random() >= options.fim_rate:
        return ids

    # BOS and EOS stay at the ends. Data that is tokenized already has no tokenizer, so keys name them.
    bos, eos = (tokenizer.bos, tokenizer.eos) if tokenizer else (config.bos_token_id, config.eos_token_id)
    start = 1 if ids[0] == bos else 0
    end = len(ids) - 1 if len(ids) > start and ids[-1] == eos else len(ids)

    first_cut, second_cut = np.sort(random.integers(start, end + 1, size=2))
    prefix, middle, suffix = ids[start:first_cut], ids[first_cut:second_cut], ids[second_cut:end]
    pre, suf, mid = [options.fim_prefix_id], [options.fim_suffix_id], [options.fim_middle_id]
    if random.random() < options.fim_spm_rate:
        # This is PSM with an empty prefix, so both orders share one format, and no sentinel precedes the middle.
        parts = [pre, suf, suffix, mid, prefix, middle]
    else:
        parts = [pre, prefix, suf, suffix, mid, middle]
    return np.concatenate([ids[:start], *parts, ids[end:]])
