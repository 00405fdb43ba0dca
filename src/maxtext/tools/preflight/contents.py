"""Opens a job's data with the readers of `train`, which check it."""

from maxtext.checkpoint import auto_keys, migrations
from maxtext.checkpoint.record import StartingPoint
from maxtext.configs.budget import batches
from maxtext.configs.data_checks import tokenizer_problem
from maxtext.configs.schema import Config
from maxtext.data import source_sizes
from maxtext.data.loader import Loader
from maxtext.data.mixing.mixture_config import entries
from maxtext.evaluation import named, tasks
from maxtext.evaluation.perplexity_sets import PerplexitySets
from maxtext.resume import held_out, position, tokenization
from maxtext.tools.preflight import inputs
from maxtext.tools.preflight.view import VisibleFiles


def check_training_data(config: Config, devices: int, start: StartingPoint, view: VisibleFiles) -> None:
    """Refuses training data that cannot be opened, or on which the run could not continue from its `start`."""
    if config.dataset_type == "olmo_grain" and config.olmo_index_path and not view.shares("/"):
        return  # The files that an index lists can be anywhere.
    if config.dataset_type == "grain" and config.grain_train_mixture_config_path:
        sources = (entry.patterns for entry in entries(config, "train"))
        listed = [each for patterns in sources for each in inputs.listed("grain_train_mixture_config_path", patterns)]
        if not inputs.check_present(listed, view):
            return
    if inputs.reads_remotely(config):
        return
    # Evaluation data can be in a store that this machine must not ask.
    unscored = {"eval_sets": "", "eval_interval": -1, "olmo_ppl_eval_interval": -1}
    remote = any("://" in each.pattern for each in _evaluation_inputs(config))
    tokenization.check_training(config.updated(unscored if remote else {}), start)
    if config.distill_teacher_path and view.sees("distill_teacher_path", config.distill_teacher_path):
        tokenization.check_frozen_models(config, start)
    kept = migrations.preserved_settings(config, start.continued.config) if start.continued else {}
    config = config.updated(kept | auto_keys.resolve(config, start.continued))
    sizes = batches(config, devices)
    *smaller, size = sizes.values()
    data = Loader(config, "train", size, smaller)
    held_out.check_fraction(config, start, data.sources)
    position.at_start(config, start, data, sizes)
    source_sizes.check_conversations(data.sources)
    if config.holds_out_documents:  # One sequence shows that there is something to score.
        Loader(config.updated({"eval_steps": 1}), "eval", 1)


def _evaluation_inputs(config: Config) -> list[inputs.Input]:
    return inputs.of_named_evals(config) + inputs.of_perplexity_sets(config) + inputs.of_data(config, "eval")


def check_held_out(config: Config, batch_size: int) -> None:
    source_sizes.check_conversations(Loader(config, "eval", batch_size).sources)


def check_perplexity_sets(config: Config, batch_size: int) -> None:
    PerplexitySets(config, batch_size)


def check_named_evals(config: Config, view: VisibleFiles, all_here: bool) -> None:
    """Opens eval_sets and eval_tasks.

    If the tokenizer or some files are not here, it checks only the form of the tasks that are.
    """
    if all_here or (config.eval_tasks and tokenizer_problem(config)):
        named.open_sets_and_tasks(config)
        return
    for each in inputs.of_named_evals(config):
        if each.key == "eval_tasks" and inputs.check_present([each], view):
            list(tasks.items(each.pattern))
