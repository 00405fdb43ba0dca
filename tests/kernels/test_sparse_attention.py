"""The indexer and attention over chosen entries, against NumPy. Gradients are checked along a random direction."""

import jax
import numpy as np
import pytest

from maxtext.kernels import chosen_rows, query_blocks
from maxtext.kernels.indexer import Indexer, choose, dense_loss, sparse_loss
from maxtext.kernels.query_blocks import Visible
from maxtext.kernels.sparse_attention import sparse_attention
from tests.reference import sparse_attention as reference
from tests.utils.test_helpers import program, tiny_config

LENGTH, ENTRIES = 20, 40
SHAPES = {
    "query": (2, LENGTH, 4, 6),
    "key": (2, ENTRIES, 2, 6),
    "value": (2, ENTRIES, 2, 5),
    "sinks": (4,),
    "own_query": (2, LENGTH, 3, 4),
    "own_key": (2, ENTRIES, 4),
    "weights": (2, LENGTH, 3),
}
INDEXER = ("own_query", "own_key", "weights")
# Each sequence has two documents. The first query of each sees nothing.
FIRST = np.where(np.arange(LENGTH) < np.array([[7], [12]]), 0, np.array([[14], [24]]))[..., None]
END = np.broadcast_to(2 * np.arange(LENGTH)[:, None], FIRST.shape)


def in_numpy(x, count, fixed):
    """Returns the choice, the output and both losses. What has no gradient is computed from `fixed`."""
    chosen, output = np.full((2, LENGTH, count), -1), np.zeros((2, LENGTH, 4, 5))
    losses = np.zeros((2, 2, LENGTH))
    for b, t in np.ndindex(2, LENGTH):
        if visible := list(range(FIRST[b, t, 0], END[b, t, 0])):
            scores, still = (
                reference.index_scores(y["own_query"][b, t], y["own_key"][b], y["weights"][b, t]) for y in (x, fixed)
            )
            best = reference.best(still, visible, count)
            chosen[b, t, count - len(best) :] = best
            output[b, t] = reference.attend(x["query"][b, t], x["key"][b], x["value"][b], best, x["sinks"])[0]
            for stage, entries in enumerate((best, visible)):
                operands = fixed["query"][b, t], fixed["key"][b], fixed["value"][b], entries, fixed["sinks"]
                losses[stage, b, t] = reference.divergence(reference.attend(*operands)[1], scores[entries])
    return chosen, (output, *losses)


def check(count, **settings):
    target, random = program(tiny_config(**settings)).target, np.random.default_rng(0)
    x, direction = ({name: random.normal(size=shape) for name, shape in SHAPES.items()} for _ in range(2))
    factors = [random.normal(size=shape) for shape in ((2, LENGTH, 4, 5), (2, LENGTH), (2, LENGTH))]

    def total(results):
        return sum((result * factor).sum() for result, factor in zip(results, factors, strict=True))

    def run(x):
        indexer, visible = Indexer(*(x[name] for name in INDEXER)), Visible(FIRST, END)
        chosen = choose(indexer, visible, count, target)
        output, probabilities = sparse_attention(x["query"], x["key"], x["value"], chosen, target, x["sinks"])
        dense = dense_loss(indexer, visible, x["query"], x["key"], target, sinks=x["sinks"])
        results = output, sparse_loss(indexer, chosen, probabilities, target), dense
        return total(results), (chosen, results)

    with jax.default_matmul_precision("highest"):
        gradient, (chosen, results) = jax.jit(jax.grad(run, has_aux=True))(jax.tree.map(np.float32, x))
    wanted_choice, wanted = in_numpy(x, count, x)
    np.testing.assert_array_equal(np.sort(chosen), wanted_choice)
    for found, expected in zip(results, wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5)
    for name in SHAPES:
        moved = (x | {name: x[name] + step * direction[name]} for step in (1e-6, -1e-6))
        after, before = (total(in_numpy(each, count, x)[1]) for each in moved)
        found = (gradient[name] * direction[name]).sum()
        np.testing.assert_allclose(found, (after - before) / 2e-6, rtol=1e-3, err_msg=name)


@pytest.mark.parametrize("count", [3, 12], ids=["gathered", "masked"])
def test_choice_attention_and_losses_match_numpy_in_blocks_that_do_not_divide_the_length(count, monkeypatch):
    monkeypatch.setattr(query_blocks, "CPU_BLOCK_ELEMENTS", 1)
    monkeypatch.setattr(chosen_rows, "on_gpus", lambda rules: True)  # So that gradients are summed in a fixed order.
    monkeypatch.setattr(chosen_rows, "SUMMED_TOGETHER", 4)
    check(count)


@pytest.mark.on_request("it compiles for eight devices")
@pytest.mark.parametrize("count", [3, 12], ids=["gathered", "masked"])
@pytest.mark.parametrize("sizes", [(2, 2, 2), (1, 4, 2)])
def test_on_a_mesh(count, sizes, eight_devices):
    mesh = {f"ici_{axis}_parallelism": size for axis, size in zip(("fsdp", "tensor", "context"), sizes, strict=True)}
    eight_devices(check, count, **mesh)
