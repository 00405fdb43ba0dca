"""Writes a SentencePiece or tiktoken tokenizer in the form of Hugging Face's tokenizer.json, with the same ids."""

import re
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from maxtext.convert.huggingface.tokenizer.files import byte_spellings
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.data.tokenization.vocabularies import SPLITS, tiktoken_ranks
from maxtext.errors import InputError, brief, optional
from maxtext.storage import buckets
from maxtext.storage.paths import user_path

SPACE = "\u2581"  # SentencePiece's.
PROBES = (
    "Hello world, it's 2024!",
    " two  spaces,\ta tab\n\nand lines ",
    "Cafe\u0301 \u4eac\u90fd \ufb01n \U0001f642",
    "a" * 37,
)


def converted(ours: Tokenizer) -> tokenizers.Tokenizer | None:
    """Returns a SentencePiece or tiktoken tokenizer in Hugging Face's form, checked on probes, or None for others."""
    kinds = {"sentencepiece": _from_sentencepiece, "tiktoken": _from_tiktoken}
    if ours.config.tokenizer_type not in kinds:
        return None
    theirs = kinds[ours.config.tokenizer_type](ours)
    for text, ids in zip(PROBES, ours.vocabulary.encode(PROBES), strict=True):
        if theirs.encode(text, add_special_tokens=False).ids != list(ids):
            raise InputError(
                f"{ours.config.tokenizer_path} has no tokenizer.json that splits {brief(text)!r} as it does."
            )
    return theirs


def _merges(ranks: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Returns BPE merges: every way to cut a token into two tokens, in order of rank.

    Both libraries merge the neighbours whose merged token ranks first, so this list gives the same ids.
    """
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    return [(left, right) for left, right in cuts if left in ranks and right in ranks]


def _from_tiktoken(ours: Tokenizer) -> tokenizers.Tokenizer:
    ranks, style = tiktoken_ranks(ours.config)
    spelling = byte_spellings()
    vocabulary = {"".join(spelling[byte] for byte in token): rank for token, rank in ranks.items()}
    theirs = tokenizers.Tokenizer(models.BPE(vocabulary, _merges(vocabulary), ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    theirs.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(SPLITS[style]), "isolated"), as_bytes])
    theirs.decoder = decoders.ByteLevel()
    names = {token: name for name, token in ours.vocabulary.specials.items()}
    end = max(ours.size, 1 + max(names))
    theirs.add_special_tokens([names.get(token, f"<|reserved_{token}|>") for token in range(len(ranks), end)])
    return theirs


def _from_sentencepiece(ours: Tokenizer) -> tokenizers.Tokenizer:
    messages = optional("sentencepiece.sentencepiece_model_pb2", "sentencepiece", "tokenizer_type=sentencepiece")
    proto = messages.ModelProto.FromString(buckets.contents(user_path(ours.config.tokenizer_path)))
    kinds, trained, pieces = proto.SentencePiece, proto.trainer_spec, proto.pieces
    user_defined = sorted((piece.piece for piece in pieces if piece.type == kinds.USER_DEFINED), key=len, reverse=True)
    if trained.model_type == trained.BPE:
        ranks = {piece.piece: -piece.score for piece in pieces if piece.type == kinds.NORMAL}
        vocabulary = {piece.piece: number for number, piece in enumerate(pieces)}
        options = {"fuse_unk": True, "byte_fallback": trained.byte_fallback, "ignore_merges": bool(user_defined)}
        model: Any = models.BPE(vocabulary, _merges(ranks), unk_token=pieces[trained.unk_id].piece, **options)
    elif trained.model_type == trained.UNIGRAM:
        model = models.Unigram([(piece.piece, piece.score) for piece in pieces], trained.unk_id, trained.byte_fallback)
    else:
        raise InputError(f"{ours.config.tokenizer_path} is neither a BPE nor a unigram model.")
    theirs, rules = tokenizers.Tokenizer(model), proto.normalizer_spec
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z| +(?= )"), ""))
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    theirs.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    if user_defined:
        theirs.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, user_defined))), "isolated")
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if rules.add_dummy_prefix:
        decoding.append(decoders.Strip(" ", 1, 0))
    theirs.decoder = decoders.Sequence(decoding)
    theirs.add_special_tokens([piece.piece for piece in pieces if piece.type in (kinds.CONTROL, kinds.UNKNOWN)])
    return theirs
