"""The types and helpers that describe how a Hugging Face class maps to our config and weights."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from maxtext.errors import InputError

Fields = dict[str, Any]  # The fields of a config.json.
Keys = dict[str, Any]  # Our config keys.
REQUIRED: Any = object()


class Link(NamedTuple):
    """A two-way translation between some fields of config.json and some of our keys."""

    read: Callable[[Fields], Keys]
    write: Callable[[Any, Any], Fields]  # Takes a `Config` and its `ModelSpec`.


class Joined(NamedTuple):
    """A tensor of a layer whose first axis has the outputs of several of our weights."""

    tensor: str
    weights: tuple[str, ...]  # In order, each as STACK.WEIGHT.
    groups: int = 1  # The order repeats this many times, each with an equal part of every weight.


@dataclass(frozen=True)
class Family:
    """The mapping for one Hugging Face class.

    An export writes only the fields that the class obeys. A model fits the class if they read back as the same model.
    """

    class_name: str  # Without ForCausalLM.
    fixed: Keys  # What the class always does.
    links: tuple[Link, ...]  # A later one overrides an earlier one.
    defaults: Fields = field(default_factory=dict)  # The class's defaults, for fields that a file may leave out.
    # Maps parts of this class's tensor names to the usual ones of tensors.py.
    tensors: Mapping[str, str] = field(default_factory=dict)
    # The tensors of weights that have no usual name, or another one here. A weight in a layer is given as STACK.WEIGHT,
    # and its tensor without model.layers.N. The stacks STACK_0, STACK_1, ... of single layers all count as STACK.
    weights: Mapping[str, str] = field(default_factory=dict)
    # Returns the tensors of integers that follow from a model's spec. An import checks them, and an export writes them.
    constants: Callable[[Any], Mapping[str, Sequence[int]]] = lambda spec: {}
    # For each table that is saved as several tensors of rows, as STACK.WEIGHT, the field that has their number.
    row_parts: Mapping[str, str] = field(default_factory=dict)
    # The patterns of published tensors that the class itself does not read, each with what they are for.
    left_out: Mapping[str, str] = field(default_factory=dict)
    # Maps parts of the names that transformers uses in memory to those of this class's files.
    in_memory_names: Mapping[str, str] = field(default_factory=dict)
    # Maps parts of the files' names of projections and experts to those of their modules in memory, which PEFT adapts.
    module_names: Mapping[str, str] = field(default_factory=dict)
    # The starts of the names of weights, as STACK.WEIGHT, for which no adapter can be exported to PEFT.
    without_peft: tuple[str, ...] = ()
    # Maps regular expressions for the names in the publisher's files to those of the files that transformers saves.
    published_names: Mapping[str, str] = field(default_factory=dict)
    # Returns the stacks of weights to which an export does not apply `tensors`.
    default_named_stacks: Callable[[Fields], tuple[str, ...]] = lambda fields: ()
    fused: str = ""  # How the class saves all experts in one tensor, if it does. See `placement.FUSED`.
    routed: bool | None = False  # Whether the class has experts. None: it may have.
    refused: tuple[str, ...] = ()  # Fields that must be off.
    offered: Callable[[Any], bool] = lambda spec: True  # Whether a model of another decoder_block may take this class.
    heads_divide_width: bool = False  # The number of heads must divide the model's width, even with a head_dim.
    heads_fill_width: bool = False  # The heads together must be exactly as wide as the model.
    joined: Callable[[Any], Sequence[Joined]] = lambda spec: ()
    # For a weight, how many axes of size 1 its tensor has before and after the weight's own.
    unit_axes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    own_tokenizer: str = ""  # The tokenizer class that AutoTokenizer always takes, whatever the folder says.
    mtp: str = ""  # Where its publisher keeps layers for multi-token prediction. See `tensors.mtp_tensor_name`.

    def read(self, fields: Fields) -> Keys:
        """Returns our keys for the fields of a config.json."""
        fields = self.defaults | fields
        for name in self.refused:
            if fields.get(name):
                raise InputError(f"{name}={fields[name]} is not supported.")
        keys: Keys = {}
        for link in self.links:
            keys |= link.read(dict(fields))
        return keys | self.fixed

    def listed_tensor(self, weight: str) -> str | None:
        """Returns the full name that `weights` gives to a weight's tensor, with {layer} for its layer's number."""
        tensor = self.weights.get(listed_as(weight))
        return f"model.layers.{{layer}}.{tensor}" if tensor and weight.startswith("layers.") else tensor

    def saved_name(self, tensor: str) -> str:
        """Returns the name that the class's files have for a tensor that may be named as it is in memory."""
        for held, own in self.in_memory_names.items():
            tensor = tensor.replace(held, own)
        return tensor

    def write(self, config: Any, spec: Any) -> Fields:
        """Returns the fields of config.json for a config and its model spec."""
        return {name: value for link in self.links for name, value in link.write(config, spec).items()}


def listed_as(weight: str) -> str:
    """Returns the name under which a `Family` lists a weight, such as ngram.table for layers.ngram_1.table."""
    return re.sub(r"^layers\.(\w+?)(_\d+)?\.", r"\1.", weight)


def same(names: str, key: str, default: Any = REQUIRED, written: Callable[[Any, Any], Any] | None = None) -> Link:
    """Links a field to a key with the same value.

    Of several `names`, separated by spaces, any is read and the first is written. `default` is for a field that is
    absent or null, and can be a function of the other fields. `written` gives the value where the key's own would not
    do, as when it is auto.
    """
    first = names.split()[0]

    def read(fields: Fields) -> Keys:
        given = [fields[name] for name in names.split() if fields.get(name) is not None]
        if given:
            return {key: given[0]}
        if default is REQUIRED:
            raise KeyError(first)
        return {key: default(fields) if callable(default) else default}

    def write(config: Any, spec: Any) -> Fields:
        return {first: written(config, spec) if written else getattr(config, key.removeprefix("base_"))}

    return Link(read, write)


def either(name: str, key: str, values: Mapping[Any, Any], written: Callable[[Any, Any], Any] | None = None) -> Link:
    """Links a field to a key through `values`, which maps theirs to ours. An absent field counts as null."""

    def read(fields: Fields) -> Keys:
        return {key: choose(name, fields.get(name) if None in values else fields[name], values)}

    def write(config: Any, spec: Any) -> Fields:
        ours = written(config, spec) if written else getattr(config, key)
        return {name: next((theirs for theirs in values if values[theirs] == ours), next(iter(values)))}

    return Link(read, write)


def only_written(write: Callable[[Any, Any], Fields]) -> Link:
    """Returns a link that an export writes and an import ignores."""
    return Link(lambda fields: {}, write)


def if_there(part: Callable[[Any], Any], *links: Link) -> tuple[Link, ...]:
    """Returns `links` changed to write nothing unless `part(spec)` is true."""

    def guarded(link: Link) -> Link:
        return Link(link.read, lambda config, spec: link.write(config, spec) if part(spec) else {})

    return tuple(map(guarded, links))


def choose(name: str, value: Any, known: Mapping[Any, Any]) -> Any:
    """Returns known[value], or raises an error that names the field and its supported values."""
    if value not in known:
        raise InputError(f"{name}={value} is not supported. These are: {', '.join(map(str, known))}.")
    return known[value]
