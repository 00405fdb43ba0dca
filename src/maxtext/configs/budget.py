"""Turns a job that is said in tokens and rows into steps and micro-batches, for a number of devices."""

from typing import TypeVar

from maxtext.configs import balancing, checks
from maxtext.configs.derived import balanced_rows, rows_of, stages
from maxtext.configs.fields import defaults, divisors
from maxtext.configs.files import EXCLUSIVE_KEYS, Settings, is_set
from maxtext.configs.schema import Batching, Config
from maxtext.errors import InputError

B = TypeVar("B", bound=Batching)
MOST_STEPS = 2**31 - 1


def as_loaded(config: Config, given: Settings) -> Config:
    """Refuses a thing that is said twice, and fills in what needs no devices. `given` has the model's settings too."""
    for key, other, *_ in EXCLUSIVE_KEYS:
        if getattr(config, key) is None or not is_set(given, other):
            continue
        # A copy of base.yml has every key, so in a file a default does not count.
        if not (given[other].in_file and given[other].value == defaults()[other].value):
            raise InputError(
                f"{key}={getattr(config, key)} ({given[key].origin}) takes the place of "
                f"{other}={getattr(config, other)} ({given[other].origin}). Keep one."
            )
    if not config.per_device_batch_size:
        value, origin = given["per_device_batch_size"]
        raise InputError(f"per_device_batch_size={value} ({origin}): it should be above 0.")
    config = balancing.with_recipe(config, given)
    if not (rows := config.global_batch_size):
        return config
    if "per_device_batch_size" not in given:
        config = config.updated({"per_device_batch_size": 0})
    return config if config.enable_rampup_batch_size else _with_steps(config, {0: rows})


def derived_keys(config: Config) -> set[str]:
    """Those whose place a rival has taken, as total_tokens takes that of steps."""
    return {other for key, *others in EXCLUSIVE_KEYS if getattr(config, key) is not None for other in others}


def sized(config: Config, devices: int, since: tuple[int, int] = (0, 0)) -> Config:
    """`since` is the step at which a run goes on, and the tokens before it, which batches of another size can have."""
    config = with_batch(config, devices)
    config = _with_steps(config, batches(config, devices), since)
    if problem := not config.anneal_tokens and checks.schedule_problem(config):
        raise InputError(problem)
    return config


def with_batch(config: B, devices: int) -> B:
    """With the micro-batches that make up global_batch_size."""
    if not (rows := config.global_batch_size):
        return config
    whole = divisors(rows // devices) if rows % devices == 0 else []
    usual = float(defaults()["per_device_batch_size"].value)
    good = [size for size in whole if _splits_nothing(config, size, devices, rows)]
    best = max((size for size in good if size <= usual), default=min(good, default=rows / devices))
    each = config.per_device_batch_size or best
    micro_batch = max(rows_of(devices, each), 1)
    if rows % micro_batch:
        other = f", or a per_device_batch_size from {whole[:12]}" if whole else ""
        raise InputError(
            f"global_batch_size={rows} must be a multiple of {micro_batch}: {devices} device(s) x "
            f"per_device_batch_size={each:g}. Use {multiples_near(rows, micro_batch)}{other}."
        )
    sizes = {"per_device_batch_size": float(each), "gradient_accumulation_steps": rows // micro_batch}
    return config.updated(sizes)


def at_batch_size(config: Config, per_device: float) -> Config:
    """For one stage of a ramp-up."""
    fixed = {"per_device_batch_size": per_device, "enable_rampup_batch_size": False, "global_batch_size": None}
    return config.updated(fixed)


def batches(config: Batching, devices: int) -> dict[int, int]:
    """The rows of a step, by the first step that has so many."""
    count = config.gradient_accumulation_steps
    return {step: rows_of(devices, size) * count for step, size in stages(config, devices)}


def multiples_near(number: int, unit: int) -> str:
    below = number // unit * unit
    return f"{below} or {below + unit}" if below else str(unit)


def _splits_nothing(config: Batching, per_device: int, devices: int, global_batch: int) -> bool:
    """Whether a micro-batch holds whole passes, and each replica's part of it whole groups of the balancing loss."""
    if not isinstance(config, Config):
        return True
    replicas = max(config.ici_diloco_parallelism, 1) * max(config.dcn_diloco_parallelism, 1)
    balanced = config.num_experts > 1 and config.load_balance_loss_weight > 0
    group = replicas * balanced_rows(config, global_batch // replicas or 1) if balanced else 1
    return per_device % (config.rows_per_pass or 1) == 0 and per_device * devices % group == 0


def _with_steps(config: Config, rows: dict[int, int], since: tuple[int, int] = (0, 0)) -> Config:
    length = config.max_target_length

    def step_after(tokens: int, step: int) -> int:
        """The first step by which so many more tokens have been trained on."""
        for size, end in zip(rows.values(), [*rows, MOST_STEPS][1:], strict=True):
            taken = max(min(-(-tokens // (max(size, 1) * length)), end - step), 0)
            step, tokens = step + taken, tokens - taken * size * length
        if tokens > 0:
            raise InputError(f"The tokens take over {MOST_STEPS:,} steps, the limit. Use fewer, or a larger batch.")
        return step

    found = {}
    if config.anneal_tokens:
        found["steps"] = step_after(config.anneal_tokens, since[0])
    elif config.total_tokens:
        past = config.total_tokens <= since[1]  # Then the steps are those of the run that reached it.
        found["steps"] = since[0] if past else step_after(config.total_tokens - since[1], since[0])
    if config.warmup_tokens is not None:
        step, behind = since if config.warmup_tokens > since[1] else (0, 0)
        found["warmup_steps"] = step_after(config.warmup_tokens - behind, step)
    if config.wsd_decay_tokens:
        found["wsd_decay_steps"] = step_after(config.wsd_decay_tokens, max(rows)) - max(rows)
    return config.updated(found)
