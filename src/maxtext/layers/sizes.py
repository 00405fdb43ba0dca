"""The keys of the sizes that several kinds of part read."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from maxtext.configs.fields import Count, Group, Needs

ABSENT = "-"  # In a pattern, a layer that lacks the part.


class Sizes(Group):
    """The base of each part's keys. The config's checks call every subclass's own `problems` and `needs`."""

    global_parameter_scale: Count
    base_emb_dim: Count
    base_num_decoder_layers: Annotated[Count, Field(le=10_000)]
    base_num_query_heads: Count
    base_num_kv_heads: Count
    head_dim: Annotated[Count, Field(multiple_of=2)]
    base_mlp_dim: Count

    def problems(self) -> Iterator[str]:
        """Yields what is wrong with the keys of one class, each with its fix."""
        return iter(())

    def needs(self) -> Needs:
        """Yields the conditions under which the keys of one class have an effect."""
        return iter(())

    def of_all_parts(self, method: str) -> list[Any]:
        """Returns all that the method `problems` or `needs` yields, in each class of keys that defines it."""
        return [each for keys in type(self).__mro__ if method in vars(keys) for each in vars(keys)[method](self)]

    def _growth(self, turn: int) -> int:
        """Returns the factor of global_parameter_scale on heads and MLP (turn 0), the width (1) or the depth (2).

        Each doubling of the parameters goes to one of the three in turn.
        """
        rounds, extra = divmod(self.global_parameter_scale.bit_length() - 1, 3)
        return 1 << (rounds + (extra > turn))

    @property
    def num_query_heads(self) -> int:
        return self.base_num_query_heads * self._growth(0)

    @property
    def num_kv_heads(self) -> int:
        return self.base_num_kv_heads * self._growth(0)

    @property
    def mlp_dim(self) -> int:
        return self.base_mlp_dim * self._growth(0)

    @property
    def emb_dim(self) -> int:
        return self.base_emb_dim * self._growth(1)

    @property
    def num_decoder_layers(self) -> int:
        return self.base_num_decoder_layers * self._growth(2)
