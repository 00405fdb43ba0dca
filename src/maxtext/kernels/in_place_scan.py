"""Makes a scan write its stacked outputs in place, such as the activations that layers save for the backward pass.

`lax.scan` copies each saved value into its stack after the body has used it. XLA lets a GPU kernel write straight into
a stack only if that write is the kernel's sole use. So here a value goes into its stack as soon as it is made, and the
rest of the body reads it from there. Differentiation makes these scans, which is why they are rewritten in the jaxpr.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters.partial_eval import dce_jaxpr

SMALLEST_BYTES = 2**20  # A smaller value is copied in less time than a kernel takes to launch.
Evaluate = Callable[[JaxprEqn, list[Any]], Sequence[Any]]


def with_scans_in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns `function` with its outermost scans rewritten. It gives the same values, and cannot be differentiated."""

    def rewritten(*arguments: Any) -> Any:
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        # Differentiation also saves values that nothing needs. Reading them back would keep their stacks alive.
        closed = ClosedJaxpr(dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), True)[0], closed.consts)

        def evaluate(equation: JaxprEqn, operands: list[Any]) -> Sequence[Any]:
            if not _benefits(equation):
                return _evaluate_equation(closed.jaxpr, equation, operands)
            with jax.named_scope(str(equation.source_info.name_stack) or "scan"):
                return _scan(equation, operands)

        results = _interpret(closed, jax.tree.leaves(arguments), evaluate)
        return jax.tree.unflatten(jax.tree.structure(shapes), results)

    return rewritten


def _benefits(equation: JaxprEqn) -> bool:
    """Returns whether this is a scan with large outputs. One that offloads any is left as the compiler expects it."""
    if equation.primitive.name != "scan":
        return False
    outputs: list[Any] = equation.params["jaxpr"].jaxpr.outvars
    on_device = all(output.aval.memory_space == jax.memory.Space.Device for output in outputs)
    return on_device and any(map(_is_large, outputs))


def _scan(scan: Any, operands: list[Any]) -> list[Array]:
    """Evaluates a scan equation as a while loop that writes each large output into its stack as soon as it is made."""
    closed, length = scan.params["jaxpr"], scan.params["length"]
    body = closed.jaxpr
    # A scan takes constants, carries and stacks, and gives carries and stacks. Stacks have one dimension more.
    carried = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(scan.outvars, body.outvars, strict=True))
    whole = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(scan.invars, body.invars, strict=True))
    constants, first, inputs = operands[: whole - carried], operands[whole - carried : whole], operands[whole:]
    saved = body.outvars[carried:]
    stack_indices = {
        value: stack_index for stack_index, value in enumerate(saved) if isinstance(value, Var) and _is_large(value)
    }

    def step(state: tuple[Array, list[Array], list[Array]]) -> tuple[Array, list[Array], list[Array]]:
        count, carry, stacks = state[0], state[1], list(state[2])
        index = length - 1 - count if scan.params["reverse"] else count
        written: set[int] = set()

        def read(stack: Array) -> Array:
            return lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)

        def write(stack_index: int, value: Array) -> None:
            stacks[stack_index] = _write_to_stack(stacks[stack_index], value, index)
            written.add(stack_index)

        def evaluate(equation: JaxprEqn, operands: list[Any]) -> list[Any]:
            results = list(_evaluate_equation(body, equation, operands))
            for number, name in enumerate(equation.outvars):
                if (stack_index := stack_indices.get(name)) is not None:
                    write(stack_index, results[number])
                    # Without the barrier, XLA would hand the value itself to its readers again.
                    results[number] = read(lax.optimization_barrier(stacks[stack_index]))
            return results

        results = _interpret(closed, [*constants, *carry, *map(read, inputs)], evaluate)
        for stack_index, value in enumerate(results[carried:]):
            if stack_index not in written:
                write(stack_index, value)
        return count + 1, results[:carried], stacks

    # XLA leaves out the zeros where it sees that the loop overwrites all of them.
    empty = [jnp.zeros(stack.aval.shape, stack.aval.dtype) for stack in scan.outvars[carried:]]
    _, carry, stacks = lax.while_loop(lambda state: state[0] < length, step, (jnp.int32(0), first, empty))
    return [*carry, *stacks]


def _write_to_stack(stack: Array, value: Array, index: Array, axis: int = 0) -> Array:
    """Puts a value in a stack. Under `vmap`, JAX's own update would become a scatter, which copies."""

    @custom_vmap
    def write(stack: Array, value: Array, index: Array) -> Array:
        return lax.dynamic_update_index_in_dim(stack, value, index, axis, allow_negative_indices=False)

    @write.def_vmap
    def write_batched(size: int, batched: list[bool], stack: Array, value: Array, index: Array) -> tuple[Array, bool]:
        stack = stack if batched[0] else lax.broadcast(stack, [size])
        value = value if batched[1] else lax.broadcast(value, [size])
        return _write_to_stack(stack, value, index, axis + 1), True

    return write(stack, value, index)


def _is_large(value: Any) -> bool:
    return value.aval.size * value.aval.dtype.itemsize >= SMALLEST_BYTES


def _interpret(closed: Any, arguments: Sequence[Any], evaluate: Evaluate) -> list[Any]:
    """Runs a closed jaxpr, with `evaluate` for each equation."""
    jaxpr = closed.jaxpr
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *arguments), strict=True))

    def value(name: Var | Literal) -> Any:
        return name.val if isinstance(name, Literal) else values[name]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, evaluate(equation, list(map(value, equation.invars))), strict=True))
    return list(map(value, jaxpr.outvars))


def _evaluate_equation(jaxpr: Jaxpr, equation: JaxprEqn, operands: list[Any]) -> list[Any]:
    """Runs one equation of `jaxpr` as JAX would, with its name and its context."""
    given = {name: x for name, x in zip(equation.invars, operands, strict=True) if isinstance(name, Var)}
    alone = jaxpr.replace(constvars=[], invars=list(given), outvars=equation.outvars, eqns=[equation])
    return jax.core.eval_jaxpr(alone, [], *given.values())
