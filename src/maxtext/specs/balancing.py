"""The groups of sequences over which the routers' losses and metrics are taken."""

from dataclasses import dataclass

from maxtext.configs.derived import balanced_sequences
from maxtext.configs.fields import divisors
from maxtext.configs.schema import Config, ObjectiveKeys
from maxtext.errors import InputError
from maxtext.specs.layout import Layout


@dataclass(frozen=True)
class Balancing:
    form: str
    weight: float
    z_weight: float
    sequences: int  # The consecutive sequences that are balanced together.
    ranks: int  # Local balancing assigns those in turn to this many groups.
    metric_ranks: int
    previous_step: bool = False  # Whether the experts' shares of the choices are those of the previous step.

    @property
    def sequences_at_once(self) -> int:
        """The sequences that a micro-batch must hold together, as a group's gradient needs all of its choices."""
        return self.sequences if self.weight and not self.previous_step else 1


def balancing(config: ObjectiveKeys, layout: Layout) -> Balancing:
    """Returns the groups of a job with this layout, or raises if its batches would split one."""
    form, batch = config.load_balance_form, layout.global_batch
    sequences = balanced_sequences(config, batch)
    ranks = config.olmo_data_parallel_ranks if form == "olmo_local" else 1
    weight, previous_step = config.load_balance_loss_weight, config.balances_by_previous_step
    within = layout.micro_batch if weight and not previous_step else batch
    if within % sequences:
        raise InputError(
            f"The {form} balancing loss is over groups of {sequences} sequences, and a micro-batch of "
            f"{layout.micro_batch} would split one. "
            f"Set load_balance_group_seqs to one of {divisors(layout.micro_batch)}, "
            "or load_balance_counts=previous_step, which balances the global batch with any accumulation."
        )
    if sequences % ranks:
        raise InputError(f"olmo_data_parallel_ranks={ranks} must divide load_balance_group_seqs, which is {sequences}.")
    metric_sequences = config.router_metrics_group_seqs or batch // config.olmo_data_parallel_ranks
    if not metric_sequences or batch % metric_sequences:
        raise InputError(f"router_metrics_group_seqs must divide the global batch. Use one of {divisors(batch)}.")
    metric_ranks = batch // metric_sequences
    return Balancing(form, weight, config.router_z_loss_weight, sequences, ranks, metric_ranks, previous_step)


def sequences_at_once(config: Config, replica: Layout) -> int:
    """Returns the sequences that a micro-batch must hold together, after checking the groups against the layout."""
    return balancing(config, replica).sequences_at_once if config.num_experts > 1 else 1


def is_unbalanced(config: Config) -> bool:
    """Returns whether the model has routers that neither a loss nor a bias update keeps balanced."""
    by_bias = config.routed_bias and config.routed_bias_form == "choice" and config.routed_bias_update_rate > 0
    chooses = config.num_experts_per_tok < config.num_experts and not config.use_random_routing
    return chooses and not by_bias and not config.load_balance_loss_weight
