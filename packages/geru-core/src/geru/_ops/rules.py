"""The spec's rules on types, shapes and targets, applied to an operation's parameters.

Operands come by position. Those that are left out are numbers, or an `out` that was not given.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import zip_longest

from geru._base.positions import OUT, A, X, Y
from geru._base.types import QUANTIZED
from geru._ops.engine_slots import ACCEPTED, STORE_LAST, STORE_TABLE
from geru._ops.operation import Parameter
from geru._ops.problem import Operand
from geru._ops.recipe import Parsed, Shape, lined_up

MAX_BATCH_AXES = 4


def check_types(parsed: Parsed, dtypes: dict[int, str], numbers: dict[int, float | complex | None]) -> None:
    parameters, matrix = parsed.parameters, parsed.parameters[A].name
    for k, dtype in dtypes.items():
        if k != OUT and dtype not in (allowed := parameters[k].types or ()):
            raise TypeError(f"{parameters[k].name} has type {dtype}; convert it to one of {', '.join(allowed)}")

    complex_types = {k: dtype for k, dtype in dtypes.items() if dtype.startswith("complex")}
    complex_types |= {k: "complex" for k, number in numbers.items() if isinstance(number, complex)}
    for k, dtype in complex_types.items():
        name = parameters[k].name
        if parameters[k].if_complex:
            raise TypeError(parameters[k].if_complex.format(name=name, dtype=dtype))
        if A not in complex_types:
            raise TypeError(f"{name} is {dtype} but {matrix} is {dtypes[A]}; make {matrix} complex or {name} real")
    for k in parsed.row_outputs:
        if A in complex_types and k in dtypes and k not in complex_types:
            raise TypeError(f"{parameters[k].name} has type {dtypes[k]}; it must be complex, as {matrix} is")
    _check_type_of_out(parameters[OUT], dtypes.get(OUT), dtypes[A])


def _check_type_of_out(out: Parameter, dtype: str | None, of_matrix: str) -> None:
    if out.types is None:
        if dtype not in (None, of_matrix):
            hint = ", unless the epilogue ends in quantize" if dtype in QUANTIZED else ""
            raise TypeError(f"out has type {dtype}; it must have the type of A, {of_matrix}{hint}")
    elif dtype is None:
        raise ValueError(f"{out.required_by} needs out=, an array of one of {', '.join(out.types)}")
    elif dtype not in out.types:
        raise TypeError(f"out has type {dtype}; {out.required_by} writes one of {', '.join(out.types)}")


def check_shapes(parsed: Parsed, shapes: dict[int, Shape]) -> Shape:
    """Returns the shape `(..., m, n)` that the call works on."""
    parameters, own, matrix = parsed.parameters, shapes[A], parsed.parameters[A].name
    if len(own) < 2:
        raise ValueError(f"{matrix} has shape {own}; it must be a matrix (m, n) or a batch of them (..., m, n)")
    if len(own) - 2 > MAX_BATCH_AXES:
        raise ValueError(f"{matrix} has {len(own) - 2} batch axes in shape {own}; reshape to {MAX_BATCH_AXES} or fewer")
    if parameters[A].is_square and own[-2] != own[-1]:
        raise ValueError(f"{matrix} has shape {own}; it must be square, (n, n) or (..., n, n)")
    _check_entries(parsed, shapes)
    shape = parsed.shape_of(shapes)
    for parameter, got in argument_shapes(parsed, shapes):
        if parsed.has_tokens and parameter is parsed.declared[X] and len(got) != len(shape) - 1:
            axes = ", ".join(["N", *map(str, shape[1:-1])])
            raise ValueError(f"x has shape {got}; for N tokens and {matrix} of shape {own} it must be ({axes})")
        if wanted := _wanted(parameter, got, shape):
            index = "" if parsed.index is None else f" and an index of {shapes[parsed.index][-1]} slots"
            raise ValueError(f"{parameter.name} has shape {got}; for {matrix} of shape {own}{index} it must {wanted}")
        if parameter.scale:
            _check_unambiguous(parsed, parameter, got, shape)
    if parsed.store is not None and {STORE_TABLE, STORE_LAST}.isdisjoint(parsed.parts):
        _check_store(parsed, shapes[parsed.store], shape)
    if parsed.has_factors and shapes[X][-1] != shapes[Y][-1]:
        raise ValueError(f"X has shape {shapes[X]} and Y has shape {shapes[Y]}; their last axes must be the same k")
    if shape[-1] == 0 and any(parameter.needs_elements for parameter in parameters):
        raise ValueError(f"{matrix} has shape {own}, and an empty row has no max or min; use 'sum', or skip the call")
    return shape


def _check_entries(parsed: Parsed, shapes: dict[int, Shape]) -> None:
    own, matrix = shapes[A], parsed.parameters[A].name
    index = None if parsed.index is None else shapes[parsed.index]
    if index is not None and parsed.has_tokens:
        _check_by_entry(parsed, shapes, index[-1:])
    if index is not None and len(index) != 1 and ACCEPTED not in parsed.parts:
        raise ValueError(f"index has shape {index}; it must be a vector of slots")
    if index is not None and len(own) == 2:
        raise ValueError(f"index picks slots on the first batch axis, and {matrix} of shape {own} has none")
    if parsed.offsets is not None:
        if len(own) == 2:
            raise ValueError(f"offsets gives tokens to the first batch axis, and {matrix} of shape {own} has none")
        entries, got = index[-1] if index else own[0], shapes[parsed.offsets]
        if got != (entries + 1,):
            raise ValueError(f"offsets has shape {got}; for {entries} entries it must have {entries + 1} bounds")


def _check_by_entry(parsed: Parsed, shapes: dict[int, Shape], entries: Shape) -> None:
    """The tables and the vectors that come with `EngineSlots`."""
    for k in parsed.indices:
        role, got = parsed.roles[k], shapes[k]
        if role.spans == "table" and (len(got) != 2 or got[0] == 0 or got[1:] != entries):
            raise ValueError(f"{role.name} has shape {got}; it must be a table, with some slots for each entry")
        if role.spans == "index" and k != parsed.index and got != entries:
            raise ValueError(f"{role.name} has shape {got}; it must have a value for each entry, {entries}")


def _check_store(parsed: Parsed, got: Shape, shape: Shape) -> None:
    wanted = shape[:2] if parsed.has_tokens and parsed.offsets is None else shape[:1]
    if got != wanted:
        meaning = "a slot for each token" if parsed.has_tokens else "that of index"
        raise ValueError(f"store has shape {got}; it must have {meaning}, {wanted}")


def argument_shapes(parsed: Parsed, shapes: dict[int, Shape]) -> Iterator[tuple[Parameter, Shape]]:
    """Each argument that must fit the matrix, with its shape. That of a lazy value follows from its leaves."""
    for k, parameter in enumerate(parsed.declared):
        if k in parsed.lazy.leaves:
            leaves = [(parsed.parameters[n], shapes[n]) for n in parsed.lazy.leaves[k] if n in shapes]
            yield parameter, _lazy_shape(parameter, leaves)
        elif k in shapes and k != A and not (parameter.is_index or parameter.is_internal):
            yield parameter, shapes[k]


def _lazy_shape(parameter: Parameter, leaves: list[tuple[Parameter, Shape]]) -> Shape:
    def on_its_axes(leaf: Parameter, shape: Shape) -> Shape:
        *batch, m, n = lined_up(leaf, shape, 2 + max(0, len(shape) - len(leaf.axes)), 1)
        return (*batch, *(m if axis == "m" else n for axis in parameter.axes))

    shapes, result = [on_its_axes(*leaf) for leaf in leaves], []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):  # not NumPy's function, as sizes may be symbolic
        result.append(next((size for size in sizes if size != 1), 1))
        if any(size not in (1, result[-1]) for size in sizes):
            listed = ", ".join(str(shape) for shape in shapes)
            raise ValueError(f"the arrays in {parameter.name} come to the shapes {listed}, which do not broadcast")
    return tuple(reversed(result))


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))


def _wanted(parameter: Parameter, got: Shape, shape: Shape) -> str | None:
    """What the operand's shape must be, if it is not that."""
    batch, (m, n) = shape[:-2], shape[-2:]
    own = tuple(m if axis == "m" else n for axis in parameter.axes if axis != "k")
    if "k" in parameter.axes:
        return _wanted_of_factor(parameter, got, batch, own[0])
    if parameter.written:
        return None if got == batch + own else f"have shape {batch + own}"
    if parameter.broadcasts:
        return None if _broadcasts(got, batch + own) else f"broadcast to {batch + own}"
    if not own:
        return None if _broadcasts(got, batch) else f"broadcast to the batch shape, {batch}"
    if len(own) == 1:
        if got[-1:] == own and _broadcasts(got[:-1], batch):
            return None
        wanted = f"have one value per {'row' if parameter.axes == ('m',) else 'column'}, {own}"
        wanted += f", with batch axes that broadcast to {batch}" if batch else ""
        return wanted + (f"; pass {parameter.name}[..., 0]" if got[-2:] == (*own, 1) else "")
    if parameter.scale and got and got[-2:] not in ((1, 1), (m, 1), (1, n), *[(m, n)] * parameter.may_be_full):
        wanted = f"be 0-d, or end in (1, 1), in ({m}, 1) for one per row, or in (1, {n}) for one per column"
        wanted += f", or in ({m}, {n})" * parameter.may_be_full
        return wanted + (f"; for one per matrix, pass {parameter.name}[..., None, None]" if got == batch else "")
    return None if _broadcasts(got, shape) else f"broadcast to {shape}"


def _wanted_of_factor(parameter: Parameter, got: Shape, batch: Shape, length: int) -> str | None:
    if got[-2:-1] == (length,) and _broadcasts(got[:-2], batch):
        return None
    wanted = f"have shape ({length}, k)" + (f", with batch axes that broadcast to {batch}" if batch else "")
    if got[-1:] == (length,) and got[-2:-1] != (length,):
        return f"{wanted}; pass {parameter.name}{'.mT' if len(got) > 1 else '[:, None]'}"
    return wanted


def _check_unambiguous(parsed: Parsed, scale: Parameter, got: Shape, shape: Shape) -> None:
    """A scale that fits the matrix, and also has exactly the batch shape, could mean either."""
    batch = shape[:-2]
    is_for_every_token = parsed.has_tokens and parsed.offsets is None and got == batch[1:]
    if (got == batch or is_for_every_token) and math.prod(got) > 1:
        each = "element" if is_full(got) else "column" if got[-1] > 1 else "row"
        raise ValueError(
            f"{scale.name} has the batch shape, {got}, and also fits the matrix, so it is ambiguous. "
            f"For one value for each matrix, pass {scale.scale}[..., None, None]. "
            f"To broadcast it from the right, with one value for each {each}, pass {scale.scale}[None, None], "
            f"which has the shape {(1, 1, *got)}"
        )


def is_full(shape: Sequence[int]) -> bool:
    """Whether an operand with the axes `(m, n)` has a value for each element."""
    return len(shape) > 1 and 1 not in shape[-2:]


def finest_first(operand: Operand) -> list[tuple[int, int]]:
    """The size of each stride, and its axis."""
    return sorted((abs(stride), axis) for axis, stride in enumerate(operand.strides))


def elements_are_distinct(strides: Sequence[tuple[int, int]], shape: Sequence[int]) -> bool:
    """Whether each axis steps over everything that the finer axes reach. `strides` are from `finest_first`."""
    reach = 0
    for stride, axis in strides:
        if stride <= reach and shape[axis] > 1:
            return 0 in shape
        reach += stride * (shape[axis] - 1)
    return True


def check_target(name: str, writable: bool, target: Operand) -> None:
    remedy = {"A": "pass a copy, or write elsewhere with out=", "S": "pass a copy"}.get(name, "pass a new array")
    if not writable:
        raise ValueError(f"{name} is read-only; {remedy}")
    if not elements_are_distinct(finest_first(target), target.shape):
        raise ValueError(f"{name} may overlap itself, with shape {target.shape} and strides {target.strides}; {remedy}")
