"""What a family's mapping is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from maxtext.errors import InputError

Fields = dict[str, Any]  # Those of a config.json.
Keys = dict[str, Any]  # Ours.
REQUIRED: Any = object()


class Link(NamedTuple):
    """Between some of their fields and some of our keys, in both directions."""

    read: Callable[[Fields], Keys]
    write: Callable[[Any, Any], Fields]  # Of a `Config` and its `ModelSpec`.


class Joined(NamedTuple):
    """A tensor of a layer whose first axis has the outputs of several of our weights."""

    tensor: str
    weights: tuple[str, ...]  # In turn, each as STACK.WEIGHT.
    groups: int = 1  # The turns go round this many times, each with an equal part of every weight.


@dataclass(frozen=True)
class Family:
    """A class is given only the fields that it obeys. A model fits it if those, read back, are the same model."""

    class_name: str  # Without ForCausalLM.
    fixed: Keys  # What the class always does.
    links: tuple[Link, ...]  # A later one overrides an earlier one.
    defaults: Fields = field(default_factory=dict)  # The class's, for fields that a file may leave out.
    tensors: Mapping[str, str] = field(default_factory=dict)  # Its own parts of names, for those of tensors.py.
    held: Mapping[str, str] = field(default_factory=dict)  # Its own parts of names, for transformers' in memory.
    usual: Callable[[Fields], tuple[str, ...]] = lambda fields: ()  # The stacks that an export leaves out of `tensors`.
    fused: str = ""  # How it saves all experts in one tensor, if it does. See `hf_places.FUSED`.
    routed: bool | None = False  # None: it may be.
    refused: tuple[str, ...] = ()  # Fields that must be off.
    offered: Callable[[Any], bool] = lambda spec: True  # Whether a model of another decoder_block may take this class.
    heads_divide_width: bool = False  # The class insists on it, even with a head_dim.
    heads_fill_width: bool = False  # Its heads together must be exactly as wide as the model.
    joined: Callable[[Any], Sequence[Joined]] = lambda spec: ()
    framed: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # Axes of size 1 before and after a weight's.
    own_tokenizer: str = ""  # The class that AutoTokenizer takes for it, whatever the folder says.
    mtp: str = ""  # Where its publisher keeps layers for multi-token prediction. See `tensors.prediction_name`.

    def read(self, fields: Fields) -> Keys:
        for name in filter((self.defaults | fields).get, self.refused):
            raise InputError(f"{name}={(self.defaults | fields)[name]} is not supported.")
        return {
            key: value for link in self.links for key, value in link.read(self.defaults | fields).items()
        } | self.fixed

    def write(self, config: Any, spec: Any) -> Fields:
        return {name: value for link in self.links for name, value in link.write(config, spec).items()}


def same(names: str, key: str, default: Any = REQUIRED, written: Callable[[Any, Any], Any] | None = None) -> Link:
    """A field that has the value of a key. Of several `names`, parted by spaces, any is read and the first is written.

    `default` is for a field that is absent or null, and can be a function of the others. `written` gives the value
    where the key's own would not do, as when it is auto.
    """
    first = names.split()[0]

    def read(fields: Fields) -> Keys:
        given = [fields[name] for name in names.split() if fields.get(name) is not None]
        if not given and default is REQUIRED:
            raise KeyError(first)
        return {key: given[0] if given else default(fields) if callable(default) else default}

    def write(config: Any, spec: Any) -> Fields:
        return {first: written(config, spec) if written else getattr(config, key.removeprefix("base_"))}

    return Link(read, write)


def either(name: str, key: str, values: Mapping[Any, Any], written: Callable[[Any, Any], Any] | None = None) -> Link:
    """A field whose few `values` each stand for one of a key's. An absent field counts as null."""

    def read(fields: Fields) -> Keys:
        return {key: choose(name, fields.get(name) if None in values else fields[name], values)}

    def write(config: Any, spec: Any) -> Fields:
        ours = written(config, spec) if written else getattr(config, key)
        return {name: next((theirs for theirs in values if values[theirs] == ours), next(iter(values)))}

    return Link(read, write)


def only_written(write: Callable[[Any, Any], Fields]) -> Link:
    return Link(lambda fields: {}, write)


def if_there(part: Callable[[Any], Any], *links: Link) -> tuple[Link, ...]:
    """Links that write only for a model of whose spec `part` gives something."""

    def guarded(link: Link) -> Link:
        return Link(link.read, lambda config, spec: link.write(config, spec) if part(spec) else {})

    return tuple(map(guarded, links))


def choose(name: str, value: Any, known: Mapping[Any, Any]) -> Any:
    if value not in known:
        raise InputError(f"{name}={value} is not supported. These are: {', '.join(map(str, known))}.")
    return known[value]
