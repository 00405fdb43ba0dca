"""A job's eval_sets and eval_tasks: opened, checked and packed once, and scored as often as needed."""

from collections.abc import Callable
from functools import cached_property

from maxtext.errors import warn
from maxtext.evaluation import named
from maxtext.evaluation.likelihood import Likelihoods
from maxtext.evaluation.tasks import EvalTask
from maxtext.metrics.report import Record
from maxtext.models import prefixes
from maxtext.models.weights import Params
from maxtext.trainers.pre_train.program import Program


class Suite:
    def __init__(self, program: Program) -> None:
        self.program, self.likelihoods = program, Likelihoods(program)
        self.tokenizer, self.parts = named.opened(program.config)  # By how the names of their metrics start.
        self.packed = {
            name: self.likelihoods.pack(part.requests, isinstance(part, EvalTask)) for name, part in self.parts.items()
        }
        self._warn()

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of all that each is asked, and of its answers."""
        return named.fingerprints(self.parts)

    def compile(self) -> None:
        for packed in self.packed.values():
            self.likelihoods.compiled(packed)

    def record(self, name: str, params: Params, between_batches: Callable[[], None]) -> Record:
        totals, lasts, _ = self.likelihoods(params, self.packed[name], between_batches)
        record = self.parts[name].record(totals, lasts)
        return {f"eval/{name}/{metric}": float(value) for metric, value in record.items()}

    def _warn(self) -> None:
        """Of what would make a score mean something else than it seems to."""
        config = self.program.config
        if prefixes.obstacle(self.program.spec) == "emo_eval_document_expert_pool":
            warn("a whole document chooses its experts (emo_eval_document_expert_pool), so scores see the answers")
        if config.quantization not in ("", "te_no_quant"):
            warn(f"quantization={config.quantization} scales by whole tensors, so scores vary a little with the batch")
