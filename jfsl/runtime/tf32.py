"""Lets a CPU round products as a GPU's tensor cores do, so that their accuracy can be measured."""

import re
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

_EXPONENT_BITS, _MANTISSA_BITS = 8, 10
_ASKS_FOR_TF32 = re.compile(r"precision HIGH\b")


def emulate(lowered: jax.stages.Lowered) -> None:
    """Rounds the operands of each product that asks for TF32, which a CPU would ignore.

    Editing the lowered program also reaches the products of gradients, and those inside loops.
    """

    def visit(operation: Any) -> Any:
        attributes = operation.attributes
        if "precision_config" in attributes and _ASKS_FOR_TF32.search(
            str(attributes["precision_config"])
        ):
            with ir.InsertionPoint(operation), operation.location:
                for index, operand in enumerate(operation.operands):
                    operation.operands[index] = _rounded(operand)
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    with module.context:
        module.operation.walk(visit)


def _rounded(operand: Any) -> Any:
    # JAX reuses a lowered program, which may thus have been here before.
    done = getattr(operand.owner, "name", "") == "stablehlo.reduce_precision"
    return operand if done else stablehlo.reduce_precision(operand, _EXPONENT_BITS, _MANTISSA_BITS)
