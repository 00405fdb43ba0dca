"""Checks a job's checkpoints, data and evaluation files."""

from maxtext.configs.budget import batches, sized
from maxtext.configs.data_checks import tokenizer_problem
from maxtext.configs.fields import divisors
from maxtext.configs.schema import Config
from maxtext.errors import InputError, note, warn
from maxtext.planner import storage
from maxtext.resume import length, maxtext_checkpoints, replicas
from maxtext.specs.layout import layout
from maxtext.tools.preflight import checkpoints, inputs
from maxtext.tools.preflight.inputs import Input
from maxtext.tools.preflight.view import VisibleFiles


def check_files(config: Config, devices: int, slices: int, view: VisibleFiles, reads_data: bool = True) -> None:
    """Refuses what `train` would, among the files that `view` sees. Without `reads_data`, data is only looked for."""
    own = checkpoints.check(config, view)
    if reads_data:  # A plan needs no weights.
        checkpoints.check_start(config, view, own)
    first = checkpoints.visible(config, view)
    unknown = config.anneal_tokens and not length.continued_step(first)
    config = sized(config, devices) if unknown else length.sized(config, devices, first)
    if config.enable_diloco and (saved := first.continued):
        replicas.announce(saved, replicas.saved_count(saved), config, layout(config, devices, slices))
    if reads_data and not first.saved and (path := length.continued_step(first)):
        maxtext_checkpoints.check_data_may_restart(config, path)
    if not (own or config.load_full_state_path):
        _check_first_steps(config, devices)
    if config.compiled_trainstep_file:
        inputs.check_present([Input("compiled_trainstep_file", config.compiled_trainstep_file)], view)

    if reads_data and config.tokenizes("train") and (problem := tokenizer_problem(config)):
        raise InputError(problem)

    def present(files: list[Input], tokenized: bool) -> bool:
        return inputs.check_present(files + inputs.of_tokenizer(config) if tokenized else files, view)

    evaluates = config.eval_interval > 0 and config.dataset_type != "synthetic"
    evaluates &= config.has_held_out or config.dataset_type == "tfds"
    training = present(inputs.of_data(config, "train"), config.tokenizes("train")) and reads_data
    held_out = evaluates and present(inputs.of_data(config, "eval"), config.tokenizes("eval")) and reads_data
    perplexity = config.olmo_ppl_eval_interval > 0 and present(inputs.of_perplexity_sets(config), False)
    named = config.has_named_evals and present(inputs.of_named_evals(config), True)
    if training or held_out or perplexity or config.has_named_evals:
        from maxtext.tools.preflight import contents  # It loads NumPy and the readers.

        batch_size = layout(config, devices, slices).eval_batch
        if training:
            contents.check_training_data(config, devices, first, view)
        if held_out:
            contents.check_held_out(config, batch_size)
        if perplexity:
            contents.check_perplexity_sets(config, batch_size)
        if config.has_named_evals:
            contents.check_named_evals(config, view, all_here=named)
    view.note_unseen()


def show_storage(config: Config, devices: int, slices: int) -> None:
    """Prints what a job's checkpoints will take, with a warning if that is very much."""
    config = sized(config, devices)
    if (found := storage.storage(config, layout(config, devices, slices).size("diloco"))).saved:
        note(f"its checkpoints take {found}")
    if too_much := storage.warning(config, found):
        warn(too_much)


def _check_first_steps(config: Config, devices: int) -> None:
    """Makes the checks that apply only to a run that starts at step 0."""
    if config.profiler and (skipped := config.skip_first_n_steps_for_profiler) >= config.steps:
        raise InputError(f"skip_first_n_steps_for_profiler={skipped} leaves no step to trace. Lower it.")
    if not (config.reads_documents and config.document_streams):
        return
    for size in batches(config, devices).values():
        if size % config.document_streams:
            raise InputError(f"document_streams must divide the batch of {size}. Use auto, or one of {divisors(size)}.")
