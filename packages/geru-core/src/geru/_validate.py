"""From the arguments of a call to a `Problem`, or to an error that says what would do."""

import numbers
from typing import Any

import numpy as np

from geru._cards import GPU_KINDS
from geru._overlap import elements_are_distinct
from geru._problem import ITEMSIZES, Operand, Problem
from geru._protocol import ArrayInfo
from geru._registry import adapter_for, adapter_named, library_of

MAX_BATCH_AXES = 4
_ARRAY = "a NumPy array, a torch tensor or a CuPy array"


def as_number(name: str, value: Any) -> float | complex | None:
    """A scalar argument as a float or a complex, or None if it is not a number."""
    if (adapter := adapter_for(type(value))) is not None:
        value = adapter.number(value)
    elif isinstance(value, np.generic):
        value = value.item() if np.can_cast(value.dtype, np.clongdouble) else None
    try:
        if isinstance(value, numbers.Real):
            return float(value)
        return complex(value) if isinstance(value, numbers.Complex) else None
    except OverflowError:
        raise ValueError(f"{name} is too large for a float64; pass a smaller number or math.inf") from None


def validate(op: str, a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any) -> Problem:
    """Check all that does not depend on where the arrays lie relative to each other."""
    scalars = {"alpha": alpha, "beta": beta}
    values = {name: as_number(name, value) for name, value in scalars.items()}
    arrays = {"A": a, "x": x, "y": y} | {name: scalars[name] for name in values if values[name] is None}
    if out is not None:
        arrays["out"] = out
    library, infos = _describe(arrays)
    operands = {name: _operand(name, info) for name, info in infos.items()}
    _check_types(op, operands, values)
    _check_shapes(operands)
    target = "A" if out is None else "out"
    _check_target(target, infos[target], operands[target])

    needs = {
        "batches": len(operands["A"].shape) > 2,
        "out": out is not None,
        "array-scalars": None in values.values(),
        "mixed-types": len({operand.dtype for operand in operands.values()}) > 1,
        "lazy-bits": any(operand.conj or operand.neg for operand in operands.values()),
        "autograd": any(info.tracked for info in infos.values()),
    }
    return Problem(
        library=library,
        device=infos["A"].device,
        a=operands["A"],
        x=operands["x"],
        y=operands["y"],
        alpha=operands.get("alpha"),
        beta=operands.get("beta"),
        out=operands[target],
        conjugate=op == "gerc" and operands["y"].is_complex,
        features=frozenset(feature for feature, needed in needs.items() if needed),
    )


def _describe(arrays: dict[str, Any]) -> tuple[str, dict[str, ArrayInfo]]:
    first = ""
    infos: dict[str, ArrayInfo] = {}
    for name, array in arrays.items():
        scalar = name in ("alpha", "beta")
        library = library_of(type(array))
        if library is None:
            wanted = f"a number or {_ARRAY}" if scalar else _ARRAY
            raise TypeError(f"{name} must be {wanted}, not {type(array).__name__}")
        first = first or library
        if library != first:
            raise TypeError(f"{name} is a {library} array but A is a {first} array; convert it to {first}")
        try:
            info = infos[name] = adapter_named(library).describe(array)
        except TypeError as error:
            raise TypeError(f"{name} is {error}") from None
        # A 0-d host array is a number anywhere. It gets this far when its gradient is wanted.
        on_host = scalar and info.tracked and info.shape == () and info.device.kind == "cpu"
        if info.device != infos["A"].device and not on_host:
            raise ValueError(f"{name} is on {info.device} but A is on {infos['A'].device}; move it there")
    return first, infos


def _operand(name: str, info: ArrayInfo) -> Operand:
    itemsize = ITEMSIZES.get(info.dtype)
    if itemsize is None:
        raise TypeError(f"{name} has type {info.dtype}; convert it to one of {', '.join(ITEMSIZES)}")
    empty = 0 in info.shape
    strides = [0 if n == 1 or empty else s for n, s in zip(info.shape, info.byte_strides, strict=True)]
    address = 0 if empty else info.address
    if any(s % itemsize for s in strides) or (info.device.kind in GPU_KINDS and address % itemsize):
        raise ValueError(
            f"{name} has byte strides {info.byte_strides} at address {address:#x}, which do not fall on "
            f"whole {info.dtype} elements; pass a copy"
        )
    return Operand(
        shape=info.shape,
        strides=tuple(stride // itemsize for stride in strides),
        dtype=info.dtype,
        misalignment=address % 16,
        conj=info.conj,
        neg=info.neg,
    )


def _check_types(op: str, operands: dict[str, Operand], values: dict[str, float | complex | None]) -> None:
    a = operands["A"]
    complex_types = {name: operand.dtype for name, operand in operands.items() if operand.is_complex}
    complex_types |= {name: "complex" for name, value in values.items() if isinstance(value, complex)}
    for name, dtype in complex_types.items():
        if op == "ger":
            raise TypeError(f"ger is for real types but {name} is {dtype}; use geru, or gerc to conjugate y")
        if not a.is_complex:
            raise TypeError(f"{name} is {dtype} but A is {a.dtype}; make A complex or {name} real")
    if "out" in operands and operands["out"].dtype != a.dtype:
        raise TypeError(f"out has type {operands['out'].dtype}; it must have the type of A, {a.dtype}")


def _broadcasts(shape: tuple[int, ...], to: tuple[int, ...]) -> bool:
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))


def _check_shapes(operands: dict[str, Operand]) -> None:
    shape = operands["A"].shape
    if len(shape) < 2:
        raise ValueError(f"A has shape {shape}; it must be a matrix (m, n) or a batch of them (..., m, n)")
    batch = shape[:-2]
    if len(batch) > MAX_BATCH_AXES:
        raise ValueError(f"A has {len(batch)} batch axes in shape {shape}; reshape to {MAX_BATCH_AXES} or fewer")
    for name, length, unit in (("x", shape[-2], "row"), ("y", shape[-1], "column")):
        got = operands[name].shape
        if got[-1:] != (length,) or not _broadcasts(got[:-1], batch):
            wanted = f"({length},)" + (f", with batch axes that broadcast to {batch}" if batch else "")
            hint = f"; pass {name}[..., 0]" if got[-2:] == (length, 1) else ""
            raise ValueError(
                f"{name} has shape {got}; A of shape {shape} needs one value per {unit}, {wanted}{hint}"
            )
    for name in ("alpha", "beta"):
        if name in operands and not _broadcasts(operands[name].shape, batch):
            raise ValueError(
                f"{name} has shape {operands[name].shape}; it must broadcast to the batch shape of A, {batch}"
            )
    if "out" in operands and operands["out"].shape != shape:
        raise ValueError(f"out has shape {operands['out'].shape}; it must have the shape of A, {shape}")


def _check_target(name: str, info: ArrayInfo, target: Operand) -> None:
    remedy = "pass a copy, or write elsewhere with out=" if name == "A" else "pass a new array"
    if not info.writable:
        raise ValueError(f"{name} is read-only; {remedy}")
    if not elements_are_distinct(target):
        raise ValueError(
            f"{name} may overlap itself, with shape {target.shape} and strides {target.strides}; {remedy}"
        )
