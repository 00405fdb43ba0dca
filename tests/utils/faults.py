"""Wrong kernels, to plant in place of right ones. Each function takes the right kernel, and gives a wrong one."""

import importlib
from pathlib import Path

import jax
import jax.numpy as jnp

from maxtext import layers
from maxtext.kernels import attention, cross_entropy, delta_rule, grouped_matmul, projection

PLACES = {
    "attention": (attention, "blocked"),
    "delta_rule": (delta_rule, "delta_rule"),
    "grouped_matmul": (grouped_matmul, "grouped_matmul"),
    "loss": (cross_entropy, "tiled"),
    "projection": (projection, "project"),
}


def plant(set_attribute, place, fault):
    # The layers load on first use. One that loaded now would keep the wrong kernel for every later test.
    for path in Path(layers.__file__).parent.glob("*/forward.py"):
        importlib.import_module(f"maxtext.layers.{path.parent.name}.forward")
    module, name = PLACES[place]
    set_attribute(module, name, fault(getattr(module, name)))


def changing(name, change):
    return lambda right: lambda *arrays, **options: right(*arrays, **options | {name: change(options[name])})


def on_result(change):
    return lambda right: lambda *arguments, **options: change(right(*arguments, **options))


ignores_segments = changing("segments", lambda segments: None)
ignores_cap = changing("cap", lambda cap: None)
window_too_long = changing("window", lambda window: window + 1)
window_too_short = changing("window", lambda window: window - 1)
one_nan = on_result(lambda x: x.at[0, -1, 0, 0].set(jnp.nan))
too_large = on_result(lambda x: x * 1.05)


def wrong_gradient(right):
    """The result is right, and the first operand's gradient is 5% too large."""
    steeper = jax.custom_vjp(lambda x: x)
    steeper.defvjp(lambda x: (x, None), lambda _, gradient: (1.05 * gradient,))
    return lambda first, *others, **options: right(steeper(first), *others, **options)


def wrong_expert(right):
    """One row goes to the empty expert after its own."""
    return lambda x, weights, sizes, tuning: right(x, weights, sizes.at[0].add(-1).at[1].add(1), tuning)


def refuses(right):
    def kernel(*arguments, **options):
        raise NotImplementedError("no such tile")

    return kernel


def crashes(right):
    def crash(x):
        raise OSError("illegal address")

    return lambda first, *others, **options: right(
        jax.pure_callback(crash, first, jax.lax.stop_gradient(first)) + first, *others, **options
    )
