"""Whether a model can be divided as a layout asks, and how the context and pipeline axes then share it."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from maxtext.configs.fields import divisors
from maxtext.configs.schema import Config, Speed
from maxtext.errors import InputError
from maxtext.layers.stacks import stacks
from maxtext.specs import counts
from maxtext.specs.layout import TENSOR, TOKENS, Layout
from maxtext.specs.model import ModelSpec
from maxtext.specs.pipeline import Pipeline

MICROBATCHES_PER_STAGE = 4  # The most under way at once. More would shrink the bubble, but each holds its activations.
BUBBLE = 0.08  # What the automatic choices aim to stay under.


def check(config: Speed, model: ModelSpec, layout: Layout) -> None:
    """Refuses a layout whose axes do not divide the sizes that they split."""

    def require(axes: tuple[str, ...], sizes: dict[str, int]) -> None:
        if uneven := [f"{key}={size}" for key, size in sizes.items() if size % layout.size(*axes)]:
            raise InputError(
                f"{layout.named(*axes)} must divide {' and '.join(uneven)}. "
                f"Use sizes that multiply to one of {divisors(math.gcd(*sizes.values()))[:12]}."
            )

    sizes: dict[tuple[str, ...], dict[str, int]] = {TENSOR: {}, TOKENS: {}}
    for part in stacks(model).values():
        for axes, own in part.splits(config).items():
            sizes.setdefault(axes, {}).update(own)
    require(TENSOR, sizes.pop(TENSOR))
    require(TOKENS, {"max_target_length": config.max_target_length})
    for axes, own in sizes.items():
        require(axes, own)
    if not model.moe and layout.size("expert") > 1 and not config.distill_teacher_path:  # Then one model has experts.
        raise InputError("ici_expert_parallelism and dcn_expert_parallelism need num_experts above 1. Use fsdp.")
    if (config.te_overlap or config.use_collective_matmul) and layout.size(*TENSOR) == 1:
        raise InputError("Overlapping transfers with matmuls needs ici_tensor_sequence_parallelism above 1.")


def context_strategy(config: Speed, model: ModelSpec, layout: Layout) -> str:
    """Returns "ulysses", "all_gather" or "balanced all_gather", or "" if the mesh has no context axis."""
    strategy, ways = config.context_parallel_strategy, layout.size("context")
    if ways == 1:
        return ""
    if strategy in ("ring", "usp"):
        raise InputError(f"context_parallel_strategy={strategy} is not supported. Use auto, ulysses or all_gather.")
    if strategy != "all_gather" and model.query_heads % layout.size(*TOKENS) == 0:
        return "ulysses"
    if strategy == "ulysses":
        raise InputError(
            f"context_parallel_strategy=ulysses needs {layout.named(*TOKENS)} to divide base_num_query_heads. "
            f"Use one of {divisors(model.query_heads)}, or context_parallel_strategy=auto."
        )
    if not config.context_parallel_load_balance:
        return "all_gather"
    if config.max_target_length % (2 * ways):
        raise InputError(
            f"context_parallel_load_balance needs a max_target_length that is a multiple of {2 * ways}. Or turn it off."
        )
    return "balanced all_gather"


def best_pipeline(
    config: Config, model: ModelSpec, layout: Layout, sizes: Sequence[int], micro_batch_limit: int
) -> tuple[int, Pipeline]:
    """Returns the sequences between two flushes of the pipeline, out of `sizes`, and the pipeline for them.

    A micro-batch need be no larger than `micro_batch_limit`. The flushes bound the activations by the number of
    stages, however many micro-batches a step has, and repeats then shrink the bubble. A stage has two micro-batches
    between flushes if that is enough, and otherwise four.
    """
    stages, given = layout.size("stage"), config.num_pipeline_microbatches
    asked = pipeline(config, model, layout, sizes[-1])  # It refuses what cannot work.
    assert asked
    for most in (2 * stages, MICROBATCHES_PER_STAGE * stages):
        if given:
            each = sizes[-1] // given
            options = [
                (sequences, sequences // each)
                for sequences in sizes
                if sequences % each == 0 and sequences // each >= min(stages, given)
            ]
        else:
            options = [(sequences, max(n for n in divisors(sequences) if n <= most)) for sequences in sizes]
        small = [
            (sequences, count)
            for sequences, count in options
            if count <= most and (given or sequences <= count * micro_batch_limit or sequences == count)
        ]
        sequences, count = max(small, key=lambda option: option[::-1]) if small else options[0]
        best = replace(asked, microbatches=count)
        if not (config.num_pipeline_repeats or config.num_layers_per_pipeline_stage) and count >= stages:
            plans = [
                replace(best, repeats=n, layers_per_stage=best.layers_per_stage // n)
                for n in divisors(best.layers_per_stage)
            ]
            # Stages that compute alike must go on doing so.
            kinds = [layer.outline for layer in model.layers] if best.differ(model.layers) else model.layers
            plans = [plan for plan in plans if not plan.differ(kinds)] or [best]
            best = next((plan for plan in plans if plan.bubble < BUBBLE), plans[-1])
        if best.bubble < BUBBLE:
            break
    return sequences, best


def pipeline(config: Config, model: ModelSpec, layout: Layout, sequences: int) -> Pipeline | None:
    """Returns the pipeline that the settings ask for, with so many sequences between flushes, or None."""
    stages, alike = layout.size("stage"), model.repeating_layers
    if stages == 1:
        return None
    layers = config.pipeline_parallel_layers or alike
    if layers > alike or layers % stages:
        fewer = f", or pipeline_parallel_layers={alike // stages * stages}" if alike > stages else ""
        raise InputError(
            f"{layout.named('stage')} must divide the {layers} layers of pipeline_parallel_layers, which can be up to "
            f"{alike}. Use one of {divisors(alike)} stages{fewer}."
        )
    own, size = layers // stages, config.num_layers_per_pipeline_stage
    repeats = config.num_pipeline_repeats or max(own // (size or own), 1)
    if repeats * (size or own // repeats) != own:
        raise InputError(
            f"num_pipeline_repeats x num_layers_per_pipeline_stage must be a stage's {own} layers. "
            f"Set one of them to one of {divisors(own)}, and the other to auto."
        )
    fitting = [count for count in divisors(sequences) if count >= stages or repeats == 1]
    count = config.num_pipeline_microbatches or max(n for n in fitting if n <= MICROBATCHES_PER_STAGE * stages)
    if count not in fitting:
        raise InputError(
            f"num_pipeline_microbatches={count} must divide the {sequences} sequences between flushes and, "
            f"with repeats, be at least the {stages} stages. Use one of {fitting}, "
            "or raise per_device_batch_size."
        )
    # A mixer's collectives cannot be inside a branch, and quantization finds its ranges over all devices.
    branches = layout.size(*TOKENS) == 1 and not config.quantization
    plan = Pipeline(stages, repeats, own // repeats, count, len(model.layers) - layers, branches)
    is_regular = config.interleave_moe_layer_step > 1 or config.delta_pre_norm
    if is_regular and plan.differ([layer.outline for layer in model.layers]):
        raise InputError(
            f"A stage's {plan.layers_per_stage} consecutive layer(s) must be a multiple of interleave_moe_layer_step, "
            "and with delta_pre_norm=true of the length of attention_pattern. "
            f"Change {layout.named('stage')}, num_pipeline_repeats or pipeline_parallel_layers."
        )
    return plan


def excess_work(plan: Pipeline | None, model: ModelSpec) -> float:
    """Returns the factor by which the layers' matmuls grow because stages compute each other's sublayers."""
    if not plan or not plan.differ([layer.outline for layer in model.layers]):
        return 1.0
    sizes = {name: counts.part(name, model).matrices for name in model.owners}
    needed = [sum(sizes[each.stack] for each in layer.sublayers) for layer in model.layers]
    computed = sum(needed[: plan.first_layer])
    for position in range(plan.layers_per_stage):
        alike = model.layers[plan.first_layer + position :: plan.layers_per_stage]
        cases: dict[Hashable, int] = {}
        for each in (each for layer in alike for each in layer.sublayers):
            cases[each.outline] = max(cases.get(each.outline, 0), sizes[each.stack])
        computed += len(alike) * sum(cases.values())
    return computed / max(sum(needed), 1)


def remarks(plan: Pipeline | None, model: ModelSpec) -> tuple[str, ...]:
    """Returns what the user should know about the work that a pipeline's stages waste."""
    if plan and (excess := excess_work(plan, model)) > 1:
        return (
            f"stages that differ in more than their mixers compute each other's parts too, which is {excess:.2f} "
            "times the matmuls. FSDP and expert parallelism have no such cost",
        )
    if not plan or plan.branches or not plan.differ(model.layers):
        return ()
    return (
        "with tensor or context parallelism or quantization, stages that differ compute each other's mixers too. Make "
        f"a stage's {plan.layers_per_stage} layer(s) in a row a multiple of the length of attention_pattern",
    )
