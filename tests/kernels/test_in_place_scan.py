import jax
import jax.numpy as jnp
import numpy as np
import pytest

from maxtext.kernels import in_place_scan

pytestmark = pytest.mark.cpu_only


@pytest.fixture(autouse=True)
def every_value_is_large(monkeypatch):
    monkeypatch.setattr(in_place_scan, "SMALLEST_BYTES", 0)


def test_the_gradient_through_a_scan_is_the_one_worked_out_by_hand():
    random = np.random.default_rng(0)
    x, weights = random.normal(size=(3, 4)).astype("f4"), random.normal(size=(5, 4, 4)).astype("f4") / 2

    def loss(weights, x, scale):
        return jax.lax.scan(lambda x, weight: (scale * jnp.tanh(x @ weight), None), x, weights)[0].sum()

    inputs, gradient, wanted = [x], np.ones_like(x), []
    for weight in weights:
        inputs.append(0.9 * np.tanh(inputs[-1] @ weight))
    for layer in reversed(range(5)):
        gradient = gradient * (0.9 - inputs[layer + 1] ** 2 / 0.9)
        wanted.insert(0, inputs[layer].T @ gradient)
        gradient = gradient @ weights[layer].T
    rewritten = jax.jit(in_place_scan.with_scans_in_place(jax.grad(loss)))
    np.testing.assert_allclose(rewritten(weights, x, 0.9), wanted, atol=1e-5)
    assert " scan[" not in str(rewritten.trace(weights, x, 0.9).jaxpr)


@pytest.mark.parametrize(("reverse", "sums"), [(False, [1, 3, 6]), (True, [6, 5, 3])])
def test_outputs_may_be_inputs_constants_or_the_same_value_twice(reverse, sums):
    def body(total, x):
        total += x
        return total, (total, total, x, 7)

    scan = in_place_scan.with_scans_in_place(lambda xs: jax.lax.scan(body, 0, xs, reverse=reverse))
    total, outputs = jax.vmap(scan)(jnp.array([[1, 2, 3]]))
    assert total.tolist() == [6] and [each[0].tolist() for each in outputs] == [sums, sums, [1, 2, 3], [7, 7, 7]]


def test_an_output_that_nothing_uses_gets_no_stack():
    def summed(xs):
        total, (_, sums) = jax.lax.scan(lambda total, x: (total + (y := 2 * x), (y, x.sum())), jnp.zeros(7), xs)
        return total, sums

    used = jax.jit(in_place_scan.with_scans_in_place(summed))
    assert str(used.trace(jnp.ones((3, 7))).jaxpr).count("dynamic_update_slice") == 1


def test_stacks_take_no_scatter_under_nested_vmaps():
    scan = in_place_scan.with_scans_in_place(lambda xs: jax.lax.scan(lambda a, x: (a + x, a + x), 0, xs)[1])
    xs, mapped = np.arange(24).reshape(2, 3, 4), jax.jit(jax.vmap(jax.vmap(scan)))
    assert mapped(xs).tolist() == xs.cumsum(2).tolist() and "scatter" not in mapped.lower(xs).as_text().split("{", 1)[1]
