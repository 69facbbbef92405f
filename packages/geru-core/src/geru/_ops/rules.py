"""The spec's rules on types, shapes and targets. Operands come by position; absent ones are numbers."""

import math

from geru._base.log import warn_the_caller
from geru._ops.problem import FLOATING, INDICES, QUANTIZED, Operand, Problem
from geru._ops.recipe import OUT, A, Role, is_indexed, roles_of
from geru._runtime.overlap import elements_are_distinct

MAX_BATCH_AXES = 4
#: The operands that have one value for each matrix, row or column, and the names of their parameters.
_FACTORS = {"decay": "decay", "the scale of quantize()": "scale"}

Shape = tuple[int, ...]


def check_types(recipe: str, dtypes: dict[int, str], numbers: dict[int, float | complex | None]) -> None:
    roles, (op, *steps) = roles_of(recipe), recipe.split()
    matrix = roles[A].name
    for k, dtype in dtypes.items():
        allowed = INDICES if roles[k].spans == "index" else FLOATING
        if k != OUT and dtype not in allowed:
            raise TypeError(f"{roles[k].name} has type {dtype}; convert it to one of {', '.join(allowed)}")

    complex_types = {k: dtype for k, dtype in dtypes.items() if dtype.startswith("complex")}
    complex_types |= {k: "complex" for k, number in numbers.items() if isinstance(number, complex)}
    for k, dtype in complex_types.items():
        name = roles[k].name
        if op == "ger":
            raise TypeError(f"ger is for real types but {name} is {dtype}; use geru, or gerc to conjugate y")
        if op != "step" and steps:
            raise TypeError(f"an epilogue is for real types but {name} is {dtype}; drop it or make {name} real")
        if A not in complex_types:
            raise TypeError(f"{name} is {dtype} but {matrix} is {dtypes[A]}; make {matrix} complex or {name} real")
    for k in dtypes.keys() - complex_types.keys():
        if A in complex_types and k > OUT and roles[k].written:
            raise TypeError(f"{roles[k].name} has type {dtypes[k]}; it must be complex, as {matrix} is")

    if "quantize" in steps:
        if OUT not in dtypes:
            raise ValueError(f"quantize needs out=, an array of one of {', '.join(QUANTIZED)}")
        if dtypes[OUT] not in QUANTIZED:
            raise TypeError(f"out has type {dtypes[OUT]}; quantize writes one of {', '.join(QUANTIZED)}")
    elif dtypes.get(OUT, dtypes[A]) != dtypes[A]:
        hint = ", unless the epilogue ends in quantize" if dtypes[OUT] in QUANTIZED else ""
        raise TypeError(f"out has type {dtypes[OUT]}; it must have the type of A, {dtypes[A]}{hint}")


def check_shapes(recipe: str, shapes: dict[int, Shape]) -> Shape:
    """Returns the shape `(..., m, n)` that the call works on."""
    roles, shape = roles_of(recipe), shapes[A]
    matrix = roles[A].name
    if len(shape) < 2:
        raise ValueError(f"{matrix} has shape {shape}; it must be a matrix (m, n) or a batch of them (..., m, n)")
    if len(shape) - 2 > MAX_BATCH_AXES:
        raise ValueError(
            f"{matrix} has {len(shape) - 2} batch axes in shape {shape}; reshape to {MAX_BATCH_AXES} or fewer"
        )
    if is_indexed(recipe):
        index = shapes[len(roles) - 1]
        if len(index) != 1:
            raise ValueError(f"index has shape {index}; it must be a vector of slots")
        if len(shape) == 2:
            raise ValueError(f"index picks slots on the first batch axis, and S of shape {shape} has none")
        shape = (*index, *shape[1:])
    for k, got in shapes.items():
        if k != A and (wanted := _wanted(roles[k], got, shape)):
            raise ValueError(f"{roles[k].name} has shape {got}; for {matrix} of shape {shapes[A]} it must {wanted}")
    if shape[-1] == 0 and {"reduce_max", "reduce_min"} & set(recipe.split()):
        raise ValueError(f"A has shape {shape}, and an empty row has no max or min; use 'sum', or skip the call")
    return shape


def _broadcasts(shape: Shape, to: Shape) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))


def _wanted(role: Role, got: Shape, shape: Shape) -> str | None:
    """What the operand's shape must be, if it is not that."""
    batch, (m, n) = shape[:-2], shape[-2:]
    if role.written:
        exact = shape if role.spans == "matrix" else shape[:-1]
        return None if got == exact else f"have shape {exact}"
    if role.spans in ("rows", "columns"):
        length = m if role.spans == "rows" else n
        if got[-1:] == (length,) and _broadcasts(got[:-1], batch):
            return None
        wanted = f"have one value per {role.spans[:-1]}, ({length},)"
        wanted += f", with batch axes that broadcast to {batch}" if batch else ""
        return wanted + (f"; pass {role.name}[..., 0]" if got[-2:] == (length, 1) else "")
    if role.spans == "batch":
        return None if _broadcasts(got, batch) else f"broadcast to the batch shape, {batch}"
    if role.name in _FACTORS and got and got[-2:] not in ((1, 1), (m, 1), (1, n)):
        return f"be 0-d, or end in (1, 1), in ({m}, 1) for one per row, or in (1, {n}) for one per column"
    return None if role.spans == "index" or _broadcasts(got, shape) else f"broadcast to {shape}"


def warn_of_ambiguous_shapes(problem: Problem) -> None:
    """A factor with exactly the batch shape was probably meant for each matrix, but it broadcasts from the right."""
    batch = problem.shape[:-2]
    for role, operand in zip(problem.roles, problem.operands, strict=True):
        if role.name in _FACTORS and operand and operand.shape == batch and math.prod(batch) > 1:
            name, spelled_out = _FACTORS[role.name], (1, 1, *batch)
            meaning = "column" if batch[-1] > 1 else "row"
            warn_the_caller(
                f"{role.name} has the batch shape, {batch}, but is read as one value for each {meaning}. For one "
                f"value for each matrix, pass {name}[..., None, None]. To keep this meaning, give it the shape "
                f"{spelled_out}"
            )


def check_target(name: str, writable: bool, target: Operand) -> None:
    remedy = {"A": "pass a copy, or write elsewhere with out=", "S": "pass a copy"}.get(name, "pass a new array")
    if not writable:
        raise ValueError(f"{name} is read-only; {remedy}")
    if not elements_are_distinct(target):
        raise ValueError(f"{name} may overlap itself, with shape {target.shape} and strides {target.strides}; {remedy}")
