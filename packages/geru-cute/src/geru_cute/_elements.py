"""Moving elements between memory and registers, and combining them: what the two kernels share.

The DSL has no complex type. Memory is therefore seen as real numbers, and every tensor's first mode is
`parts`: 1 for a real element, 2 for a complex one. These are plain Python functions, which run while a
kernel is traced and leave their instructions in it.
"""

from typing import Any, TypeAlias

import cutlass
from cutlass import cute

from geru.layout import Element, Variant

#: `(re,)` or `(re, im)`, in the arithmetic type.
Value: TypeAlias = tuple[Any, ...]

GLOBAL = getattr(cutlass, "AddressSpace", None) or cute.AddressSpace
GLOBAL = GLOBAL.gmem

PART_TYPES = {
    "float16": cutlass.Float16,
    "bfloat16": cutlass.BFloat16,
    "float32": cutlass.Float32,
    "float64": cutlass.Float64,
    "complex64": cutlass.Float32,
    "complex128": cutlass.Float64,
}


def parts(element: Element) -> int:
    return 2 if element.is_complex else 1


def _copy(source: cute.Tensor, destination: cute.Tensor, inside: cutlass.Boolean, size: int) -> None:
    """Copy `(parts, length)` under one predicate, with instructions of `size` bytes."""
    dtype = source.element_type
    atom = cute.make_copy_atom(cute.nvgpu.CopyUniversalOp(), dtype, num_bits_per_copy=8 * size)
    per_atom = cute.make_layout(8 * size // dtype.width)

    def by_atoms(tensor: cute.Tensor) -> cute.Tensor:  # (one instruction, the instructions)
        return cute.make_tensor(tensor.iterator, cute.logical_divide(cute.coalesce(tensor.layout), per_atom))

    source, destination = by_atoms(source), by_atoms(destination)
    predicate = cute.make_rmem_tensor((1, cute.size(source, mode=[1])), cutlass.Boolean)
    for k in range(cute.size(predicate)):
        predicate[k] = inside
    cute.copy(atom, source, destination, pred=predicate)


def _in_memory(run: cute.Tensor, element: Element, alignment: int) -> cute.Tensor:
    """The `(parts, length)` view of a run of real parts. An alignment also promises that it is contiguous."""
    length, stride = cute.size(run), parts(element) if alignment else cute.flatten_to_tuple(run.stride)[0]
    start = cute.make_ptr(
        run.element_type, run.iterator.toint(), GLOBAL, assumed_align=alignment or element.itemsize
    )
    return cute.make_tensor(start, cute.make_layout((parts(element), length), stride=(1, stride)))


def load(run: cute.Tensor, inside: cutlass.Boolean, element: Element, alignment: int = 0) -> cute.Tensor:
    """A 1-D run of elements, in registers. They hold nothing of use unless `inside`."""
    memory = _in_memory(run, element, alignment)
    registers = cute.make_rmem_tensor(memory.shape, memory.element_type)
    if alignment:
        _copy(memory, registers, inside, alignment)
    else:
        for k in range(cute.size(run)):
            one = _in_memory(cute.make_tensor(memory[None, k].iterator, 1), element, element.itemsize)
            _copy(one, registers[None, k], inside, element.itemsize)
    return registers


def store(values: list[Value], run: cute.Tensor, inside: cutlass.Boolean, element: Element) -> None:
    """Round the values and write them to a run, which is one element or one aligned vector."""
    size = len(values) * element.itemsize
    memory = _in_memory(run, element, size)
    exact = cute.make_rmem_tensor(memory.shape, type(values[0][0]))
    for k, value in enumerate(values):
        for part, number in enumerate(_lazy_bits(value, element)):
            exact[part, k] = number
    rounded = cute.make_rmem_tensor(memory.shape, memory.element_type)
    rounded.store(exact.load().to(memory.element_type))
    _copy(rounded, memory, inside, size)


def _lazy_bits(value: Value, element: Element) -> Value:
    flips = (element.neg, element.neg != element.conj)
    return tuple(-part if flip else part for part, flip in zip(value, flips, strict=False))


def decode(registers: cute.Tensor, element: Element, variant: Variant) -> list[Value]:
    """What `load` fetched, as values of the arithmetic type."""
    real = PART_TYPES[variant.real]
    missing = (real(0),) * (parts(variant.a) - parts(element))
    stored = [[registers[p, k] for p in range(parts(element))] for k in range(cute.size(registers, mode=[1]))]
    return [_lazy_bits(tuple(part.to(real) for part in value), element) + missing for value in stored]


def read(tensor: cute.Tensor, at: Any, inside: cutlass.Boolean, element: Element, variant: Variant) -> Value:
    """The one element at a coordinate."""
    return decode(load(run_at(tensor, at, 1), inside, element), element, variant)[0]


def scalar(operand: Any, at: Any, inside: cutlass.Boolean, element: Element | None, variant: Variant) -> Value:
    """`alpha` or `beta`, which is already a value if it is a number."""
    return read(operand, at, inside, element, variant) if element else operand[: parts(variant.a)]


def run_at(tensor: cute.Tensor, at: Any, length: int) -> cute.Tensor:
    """`length` elements along the first mode, from a coordinate on."""
    start = tensor.iterator + cute.crd2idx(at, tensor.layout)
    return cute.make_tensor(start, cute.make_layout(length, stride=tensor.stride[0]))


def _equals(value: Value, real: int) -> cutlass.Boolean:
    return value[0] == real if len(value) == 1 else (value[0] == real) & (value[1] == 0)


def needs_a(beta: Any, variant: Variant) -> cutlass.Boolean:
    """A zero on the host saves reading `a`. Waiting for one from memory would delay every other call."""
    return cutlass.Boolean(True) if variant.beta else (beta[0] != 0) | (beta[1] != 0)


def _times(p: Value, q: Value) -> Value:
    return (p[0] * q[0],) if len(p) == 1 else (p[0] * q[0] - p[1] * q[1], p[0] * q[1] + p[1] * q[0])


def _where(condition: cutlass.Boolean, p: Value, q: Value) -> Value:
    return tuple(type(u)(cutlass.select_(condition, u, v)) for u, v in zip(p, q, strict=True))


def combine(a: Value, x: Value, y: Value, alpha: Value, beta: Value) -> Value:
    """`beta*a + alpha*x*y`. Selects, not products, drop a term, so that its NaN and Inf go with it."""
    old = _times(beta, a)
    if len(a) == 2:
        old = _where(_equals(beta, 1), a, old)  # a complex 1 times Inf would make a NaN
    old = _where(_equals(beta, 0), tuple(type(part)(0) for part in a), old)
    new = tuple(p + q for p, q in zip(old, _times(_times(alpha, x), y), strict=True))
    return _where(_equals(alpha, 0), old, new)
