"""The table in which a part lists its weights. No JAX.

Modules, counts, the planner's bytes, shardings, the decay mask and checkpoints all follow from it. A weight's
dimensions have logical names, which `specs/sharding.py` maps to the mesh.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from maxtext.specs.model import ModelSpec

# The standard deviation of a standard normal that is cut off at two standard deviations.
TRUNCATED_STD = 0.87962566103423978
# The names by which remat policies know the outputs of projections.
ROLES = ("query_proj", "key_proj", "value_proj", "out_proj", "mlpwi_0", "mlpwi_1", "mlpwo")
TENSOR_PARALLEL = ("mlp", "heads", "vocab")  # The dimensions of a matrix that the tensor axes split.
LORA_RANK = "lora_rank"  # The dimension between the two factors of a LoRA adapter.


@dataclass(frozen=True)
class Init:
    """The distribution of a weight's first values."""

    mean: float = 0.0
    std: float = 0.0
    cutoff: float = 0.0  # In units of std, which is the spread before the cut.
    log_of_uniform: tuple[float, float] | None = None
    softplus_between: tuple[float, ...] = ()  # The logarithm of its softplus is uniform between those of two numbers.
    uniform_within: float = 0.0  # The largest magnitude of a uniform distribution about 0.

    def draw(self, key: Any, shape: tuple[int, ...]) -> Any:
        import jax  # Only now, as planning reads this file.

        if self.log_of_uniform:
            return jax.numpy.log(jax.random.uniform(key, shape, "float32", *self.log_of_uniform))
        if self.softplus_between:
            logarithm = jax.random.uniform(key, shape, "float32", *map(math.log, self.softplus_between))
            return jax.numpy.log(jax.numpy.expm1(jax.numpy.exp(logarithm)))
        if self.uniform_within:
            return jax.random.uniform(key, shape, "float32", -self.uniform_within, self.uniform_within)
        if not self.std:
            return jax.numpy.full(shape, self.mean)
        if self.cutoff:
            return self.mean + self.std * jax.random.truncated_normal(key, -self.cutoff, self.cutoff, shape)
        return self.mean + self.std * jax.random.normal(key, shape)


def matrix_init(spec: ModelSpec, fan_in: int, truncated: bool = True, gain: float = 1.0) -> Init:
    """Returns MaxText's distribution for a matrix, unless the model gives all of them one spread."""
    if spec.init_std:
        return Init(std=gain * spec.init_std, cutoff=spec.init_cutoff)
    std = gain * fan_in**-0.5
    return Init(std=std / TRUNCATED_STD, cutoff=2) if truncated else Init(std=std)


class Entry:
    """One weight in a part's table."""

    suffix = ""  # What the weight's name has after the entry's.
    multiplies = False  # Whether each number in it multiplies every token, and so counts in the FLOPs.
    trained = True

    def __init__(self, sizes: dict[str, int]) -> None:
        if not sizes or not all(isinstance(size, int) and size >= 0 for size in sizes.values()):
            raise ValueError(f"a weight needs a whole number for each of its named dimensions, and has {sizes}")
        self.sizes, self.shape, self.size = sizes, tuple(sizes.values()), math.prod(sizes.values())


class Weight(Entry):
    """A plain array. `sizes` are its dimensions, in order, each under its logical name.

    A weight that is not `trained` never decays. The part must stop its gradient.
    """

    def __init__(
        self, init: Init, dtype: str | None = None, /, *, multiplies: bool = False, trained: bool = True, **sizes: int
    ) -> None:
        if not isinstance(init, Init):
            raise TypeError("a Weight starts with its Init, as in Weight(Init(std=0.02), channel=64)")
        super().__init__(sizes)
        self.init, self.dtype, self.multiplies, self.trained = init, dtype, multiplies, trained


class Projection(Entry):
    """A matrix that is sharded, quantized and overlapped as the settings say. `sizes` are its input's and output's."""

    suffix, multiplies = ".kernel", True

    def __init__(self, role: str, gain: float = 1.0, /, *, bias: bool = False, **sizes: int) -> None:
        if role not in ROLES:
            raise ValueError(f"a Projection starts with its role, one of {', '.join(ROLES)}")
        if len(sizes) != 2:
            raise ValueError("a Projection has two named dimensions, as in embed=512, heads=1024")
        if sizes.keys() <= {*TENSOR_PARALLEL}:
            raise ValueError(
                "tensor parallelism splits heads, mlp and vocab, so a Projection can have only one of them"
            )
        super().__init__(sizes)
        self.role, self.gain, self.bias = role, gain, bias

    def init(self, spec: ModelSpec) -> Init:
        return matrix_init(spec, self.shape[0], self.role.startswith("mlp"), self.gain)


class Norm(Entry):
    """An RMS norm over the last axis. `shape` is that of the gains: [size], or [head, size]."""

    suffix = ".scale"

    def __init__(self, *shape: int, epsilon: float | None = None) -> None:
        super().__init__(dict(zip(("head", "norm")[-len(shape) :], shape, strict=True)))
        self.epsilon = epsilon


Table: TypeAlias = Mapping[str, "Entry | Table"]


def entries(table: Table, prefix: str = "") -> Iterator[tuple[str, Entry]]:
    """Yields each entry of a nested table, with the dotted name of its array."""
    for name, entry in table.items():
        if isinstance(entry, Entry):
            yield prefix + name + entry.suffix, entry
            if isinstance(entry, Projection) and entry.bias:
                yield f"{prefix}{name}.bias", Weight(Init(), channel=entry.shape[1])
        else:
            yield from entries(entry, f"{prefix}{name}.")


def is_table(table: object) -> bool:
    return isinstance(table, Mapping) and all(
        str(name).isidentifier() and name[0] != "_" and (isinstance(entry, Entry) or is_table(entry))
        for name, entry in table.items()
    )
