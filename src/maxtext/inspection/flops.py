"""Counts the matmul FLOPs of a lowered program. The compiler's own count takes each loop's body only once."""

import math
import re
from typing import Any

from jax.extend.mlir import ir


def matmul_flops(module: Any, devices: int) -> float:
    """Returns the matmul FLOPs of an MLIR module over all devices, with recomputation and the costliest branches.

    Matmuls inside kernels are not seen: Splash, megablox, Tokamax's and cuDNN's.
    """
    operations = [operation.operation for operation in module.body.operations]
    functions = {op.attributes["sym_name"].value: op for op in operations if op.name == "func.func"}

    def inside(operation: Any) -> float:
        blocks = (block for region in operation.regions for block in region.blocks)
        return sum(count(inner.operation) for block in blocks for inner in block.operations)

    def count(operation: Any) -> float:
        match operation.name:
            case "stablehlo.dot_general":
                numbers = re.search(
                    r"lhs_contracting_dimensions = \[(.*?)\]", str(operation.attributes["dot_dimension_numbers"])
                )
                summed = (
                    [operation.operands[0].type.shape[int(axis)] for axis in numbers[1].split(",")] if numbers else []
                )
                return 2.0 * math.prod(operation.results[0].type.shape) * math.prod(summed)
            case "func.call":
                return inside(functions[operation.attributes["callee"].value])
            case "stablehlo.while":
                return _trips(operation) * inside(operation)
            case "stablehlo.case" | "stablehlo.if":
                return max(
                    sum(count(inner.operation) for inner in branch.blocks[0].operations) for branch in operation.regions
                )
            case "sdy.manual_computation":
                return devices * inside(operation)
        return inside(operation)

    return inside(functions["main"])


def _trips(loop: Any) -> int:
    """Returns a scan's number of iterations, which is the constant in its condition. Any other loop counts once."""
    comparison = list(loop.regions[0].blocks[0].operations)[-1].operands[0].owner
    limit = comparison.operands[-1].owner
    if getattr(limit, "name", "") != "stablehlo.constant":
        return 1
    return int(ir.DenseIntElementsAttr(limit.attributes["value"])[0])
