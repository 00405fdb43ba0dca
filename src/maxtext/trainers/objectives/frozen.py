"""A frozen model inside the training step, where it follows the trained model's micro-batches."""

from dataclasses import dataclass, replace

import jax

from maxtext.data.batch import Batch
from maxtext.models.transformer import Transformer, partitioned_params, unstack_layers
from maxtext.models.weights import Params, bind


@dataclass(frozen=True)
class Frozen:
    """A model that is not trained, with its weights in the form that micro-batches use."""

    model: Transformer
    params: Params

    @classmethod
    def of(cls, model: Transformer, stored: Params) -> "Frozen":
        """Takes the stacks of layers apart as the model needs them, once a step."""
        tuning = model.target.tuning
        if tuning.pipeline:
            return cls(model, partitioned_params(model, stored))
        return cls(model, stored if tuning.scan_layers else unstack_layers(stored))

    def beside(self, trained: Transformer, batch: Batch) -> tuple[Transformer, Batch]:
        """Returns the bound model, inside the same vmaps as the trained one, and the micro-batch for it."""
        spec, target = self.model.spec, self.model.target
        rules = replace(target.rules, mapped=trained.target.rules.mapped)
        # The barrier keeps XLA from hoisting the gathered weights of every layer out of the loop over micro-batches.
        params, inputs = jax.lax.optimization_barrier((self.params, batch.inputs))
        if spec.vocab_size < trained.spec.vocab_size:  # Only synthetic data has the ids that pad a vocabulary.
            inputs = inputs.clip(max=spec.vocab_size - 1)
        return bind(Transformer(spec, replace(target, rules=rules)), params), batch._replace(inputs=inputs)
