"""Defines the evaluator that training, `Job` and `maxtext eval` share."""

from collections.abc import Callable
from typing import Protocol

from maxtext.errors import warn
from maxtext.evaluation import fingerprints, named
from maxtext.evaluation.likelihood import Likelihoods, RequestEvaluation
from maxtext.evaluation.losses import HeldOutEvaluation, LossStep, PerplexityEvaluation
from maxtext.evaluation.perplexity_sets import PerplexitySets
from maxtext.metrics.report import Record
from maxtext.trainers.pre_train.program import Program
from maxtext.trainers.state import TrainState


class Evaluable(Protocol):
    """Something that weights are scored on: the held-out data, a perplexity set, a named set or a task."""

    fingerprint: str  # It changes whenever the data does.
    batch_count: int | None  # For progress bars, where it is known in advance.

    def compile(self) -> object:
        """Compiles what `evaluate` needs, and refuses it if it does not fit in memory."""

    def evaluate(self, state: TrainState, before_batch: Callable[[], None]) -> Record:
        """Returns the metrics of `state.params`. `before_batch` can report progress, or raise to interrupt."""


class Evaluator:
    """Opens everything that a config says to evaluate, and scores weights on it.

    Every host must call `compile` and the methods that evaluate.
    """

    def __init__(self, program: Program, weights_only: bool = False) -> None:
        """Opens and checks the data. With `weights_only`, the states to evaluate have no optimizer state."""
        config, loss_step = program.config, LossStep(program, weights_only)
        self.program = program
        self.evaluations: dict[str, Evaluable] = {}
        if config.scores_held_out:
            self.evaluations[fingerprints.HELD_OUT] = HeldOutEvaluation(loss_step)
        if config.olmo_ppl_eval_interval > 0:
            sets = PerplexitySets(config, program.layout.eval_batch)
            for name in sets.sets:
                self.evaluations[fingerprints.PERPLEXITY_SET + name] = PerplexityEvaluation(loss_step, sets, name)
        if config.has_named_evals:
            likelihoods = Likelihoods(program)
            for name, source in named.open_sets_and_tasks(config).items():
                self.evaluations[name] = RequestEvaluation(likelihoods, source)
            _warn_of_misleading_scores(program)

    @property
    def fingerprints(self) -> dict[str, str]:
        """The fingerprint of each evaluation's data, by the evaluation's name."""
        return {name: evaluation.fingerprint for name, evaluation in self.evaluations.items()}

    def compile(self) -> None:
        """Compiles all evaluations ahead of their first use, and refuses any that does not fit in memory."""
        for evaluation in self.evaluations.values():
            evaluation.compile()

    def is_due(self, step: int) -> bool:
        """Returns whether any evaluation follows a training step."""
        return any(self._follows(name, step) for name in self.evaluations)

    def evaluate_due(self, step: int, state: TrainState, before_batch: Callable[[], None]) -> Record:
        """Returns the metrics of all evaluations that follow a training step."""
        record: Record = {}
        for name, evaluation in self.evaluations.items():
            if self._follows(name, step):
                record |= evaluation.evaluate(state, before_batch)
        return record

    def _follows(self, name: str, step: int) -> bool:
        config = self.program.config
        is_last = step == config.steps - 1
        if name.startswith(fingerprints.PERPLEXITY_SET):
            # OLMo-core counts steps from 1, and never evaluates after the first.
            is_periodic = step > 0 and (step + 1) % config.olmo_ppl_eval_interval == 0
            return is_periodic or (is_last and config.olmo_ppl_eval_on_finish)
        if config.eval_interval <= 0:
            return is_last
        return is_last or step in range(config.eval_start_step, config.steps, config.eval_interval)


def _warn_of_misleading_scores(program: Program) -> None:
    """Warns of settings under which the scores of sets and tasks do not mean what they seem to."""
    if program.spec.routes_by_document:
        warn("a whole document chooses its experts (emo_eval_document_expert_pool), so scores see the answers")
    quantization = program.config.quantization
    if quantization not in ("", "te_no_quant"):
        warn(f"quantization={quantization} scales by whole tensors, so scores vary a little with the batch")
