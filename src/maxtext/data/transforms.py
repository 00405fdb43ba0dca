"""Applies the plug-ins that `document_transforms` names to the token ids of each training document."""

import hashlib
from typing import Any

import numpy as np

from maxtext import registry
from maxtext.configs.schema import Data
from maxtext.data.tokenization.tokenizers import Tokenizer
from maxtext.errors import InputError, brief


def check_transformable(config: Data, name: str) -> None:
    """Refuses transforms of the data called `name`, which `config` describes, unless it has plain documents."""
    if not config.document_transforms:
        return
    setting = f"document_transforms=[{','.join(config.document_transforms)}]"
    if not config.reads_documents:
        raise InputError(
            f"{setting} needs documents, and {name} has none with dataset_type={config.dataset_type}. "
            "Use dataset_type=grain, hf or tfds, or remove document_transforms."
        )
    if config.use_sft:
        raise InputError(
            f"{setting} cannot rewrite {name}, which has conversations (use_sft=true): their loss masks would no "
            "longer match. Use plain documents, or remove document_transforms."
        )


class DocumentTransforms:
    """A run's transforms with their options, in the order in which they apply."""

    def __init__(self, config: Data, tokenizer: Tokenizer | None) -> None:
        self.config, self.tokenizer = config, tokenizer
        kinds = [registry.get("document_transform", name, config.plugins) for name in config.document_transforms]
        self.steps = [(kind, kind.parsed(config.plugin_options)) for kind in kinds]

    @property
    def identity(self) -> list[Any]:
        """The names and options as JSON, which a resumed run compares with its checkpoint's."""
        return [[kind.name, options.model_dump_json() if options else ""] for kind, options in self.steps]

    def apply(self, ids: np.ndarray, source_key: str, epoch: int, index: int) -> np.ndarray:
        """Returns the transformed ids of the document at `index` of a data source.

        The random numbers follow from the arguments and the data seed alone, so every host and resume draws the same.
        """
        seed = hashlib.sha256(f"{self.config.data_shuffle_seed} {source_key} {epoch} {index}".encode()).digest()
        random = np.random.Generator(np.random.PCG64(int.from_bytes(seed[:16], "little")))
        ids = np.array(ids, np.int32)  # A copy, so that a transform may write to it.
        for kind, options in self.steps:
            if len(ids):
                result = kind.call(ids, random, options=options, config=self.config, tokenizer=self.tokenizer)
                ids = self._validate(result, kind)
        return ids

    def _validate(self, result: Any, kind: registry.Kind) -> np.ndarray:
        """Returns a transform's result as int32, or raises an error that gives the plug-in's file and line."""
        try:
            ids = np.asarray(result)
        except (ValueError, TypeError):  # Lists of unequal lengths make no array.
            ids = np.asarray(None)
        if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
            found = f"an array of {ids.dtype} with the shape {ids.shape}" if ids.ndim else brief(repr(result), 60)
            raise registry.fault(kind.thing, f"it must return a list or a 1-D array of token ids, and returned {found}")
        vocab_size = self.config.vocab_size
        if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < vocab_size:
            wrong = ids.min() if ids.min() < 0 else ids.max()
            problem = f"it returned the id {wrong}, outside vocab_size={vocab_size}. Raise that, or use another id"
            raise registry.fault(kind.thing, problem)
        return ids.astype(np.int32)
