"""geru inside torch.compile: custom ops that make the eager call when the graph runs.

Eager calls never pass through these ops, which cost more than a whole warm call. An op takes the operands
as two lists: `outputs`, and `inputs`, with None in the place of each output and of each number that is 1.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from geru.plugin import replay
from geru.toolkit import sweep
from geru_torch._primitives import table

_A, _OUT = 0, 5


def _operands(outputs: Sequence[Tensor], inputs: Sequence[Tensor | None], written: Sequence[int]) -> list[Any]:
    operands: list[Any] = [1.0 if value is None else value for value in inputs]
    operands[_OUT] = None
    for position, output in zip(written, outputs, strict=True):
        operands[position] = output
    return operands


@contextmanager
def _lazy_bits() -> Iterator[None]:
    """A compiled graph may call an op with the dispatch keys that honour them switched off."""
    keys, excluding = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with excluding(keys.Conjugate, False), excluding(keys.Negative, False):
        yield


@torch.library.custom_op("geru::run_", mutates_args=["outputs"])
def run_(
    outputs: list[Tensor], inputs: list[Tensor | None], written: list[int], recipe: str, backend: str | None
) -> None:
    with _lazy_bits():
        replay(recipe, _operands(outputs, inputs, written), backend)


@torch.library.custom_op("geru::run", mutates_args=[])
def run(
    outputs: list[Tensor], inputs: list[Tensor | None], written: list[int], recipe: str, backend: str | None
) -> list[Tensor]:
    """The same on copies of the outputs. Inductor cannot compile a mutating op on complex tensors."""
    with _lazy_bits():
        copies = [output.clone() for output in outputs]
        replay(recipe, _operands(copies, inputs, written), backend)
    return copies


@torch.library.custom_op("geru::checked_one", mutates_args=[])
def checked_one(
    outputs: list[Tensor], inputs: list[Tensor | None], written: list[int], recipe: str, backend: str | None
) -> Tensor:
    """The number 1, once the call has passed the checks of one that autograd records.

    Such a call compiles to plain torch operations. Using this result in them keeps the checks in the graph.
    """
    operands = _operands(outputs, inputs, written)
    with torch.enable_grad():
        operands[_A] = operands[_A].detach().requires_grad_()
        replay(recipe, operands, backend, check_only=True)
    return outputs[0].new_ones((), dtype=torch.float32)


run_.register_fake(lambda *arguments: None)
run.register_fake(lambda outputs, *rest: [torch.empty_like(output) for output in outputs])
checked_one.register_fake(lambda outputs, *rest: outputs[0].new_ones((), dtype=torch.float32))


@torch.compiler.allow_in_graph
def _differentiable(
    outputs: list[Tensor], inputs: list[Tensor | None], written: list[int], recipe: str, one: Tensor
) -> list[Tensor]:
    """Dynamo does not look inside; the stage after it records the operations, and derives their gradients."""
    copies = [output.clone() for output in outputs]
    operands = _operands(copies, inputs, written)
    operands[_OUT], operands[1] = copies[0], operands[1] * one
    sweep(recipe, operands, (), None, table(operands[_A], recorded=True))
    return copies


def _tensor(value: Any, a: Tensor) -> Tensor | None:
    """A number passed to an op would be compiled in; multiplied into a tensor, it stays an input."""
    if not isinstance(value, int | float | complex):
        return None if value is None else torch.as_tensor(value)
    if not isinstance(value, complex) and statically_known_true(value == 1):
        return None
    wide = a.dtype in (torch.float64, torch.complex128)
    return a.new_ones((), dtype=torch.float64 if wide else torch.float32) * value


def trace(recipe: str, operands: tuple[Any, ...], written: tuple[int, ...], backend: str | None) -> None:
    outputs, places = [operands[position] for position in written], list(written)
    inputs = [None if k in written else _tensor(value, operands[_A]) for k, value in enumerate(operands)]
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in outputs + inputs):
        detached = [None if t is None else t.detach() for t in inputs]
        one = checked_one([t.detach() for t in outputs], detached, places, recipe, backend)
        results = _differentiable(outputs, inputs, places, recipe, one)
    elif operands[_A].is_complex():
        results = run(outputs, inputs, places, recipe, backend)
    else:
        return run_(outputs, inputs, places, recipe, backend)
    for output, result in zip(outputs, results, strict=True):
        output.copy_(result)
