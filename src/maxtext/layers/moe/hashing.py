"""Hash routing, in which a fixed table gives the experts of each token id. No JAX is imported."""

from dataclasses import dataclass
from typing import Any

from maxtext.layers.table import Init, Weight


def expert_table(vocab_size: int, experts: int, top_k: int) -> Weight:
    """Returns the table's entry. It holds integers in float32, as every weight must be able to have a gradient."""
    return Weight(BalancedChoices(experts=experts), "float32", trained=False, token=vocab_size, choice=top_k)


@dataclass(frozen=True)
class BalancedChoices(Init):
    """Draws distinct experts for each token id, as [..., id, choice].

    Each run of consecutive ids shares out one random permutation of the experts. Neighbouring ids of a BPE vocabulary
    have similar frequencies, so the load is spread evenly among frequent tokens as well as rare ones.
    """

    experts: int = 1

    def draw(self, key: Any, shape: tuple[int, ...]) -> Any:
        import jax

        *layers, ids, top_k = shape
        run = self.experts // top_k
        permutations = jax.random.uniform(key, (*layers, -(-ids // run), self.experts)).argsort()
        return permutations[..., : run * top_k].reshape(*layers, -1, top_k)[..., :ids, :]
