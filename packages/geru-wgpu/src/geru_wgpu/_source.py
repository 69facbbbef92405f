"""The WGSL of one dispatch: the templates in `wgsl/`, filled in with a spec's facts and formulas."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from geru.toolkit import KernelSpec
from geru_wgpu._access import Access
from geru_wgpu._formula import CAREFUL, Pass
from geru_wgpu._quirks import Quirks
from geru_wgpu._series import erfc_fit, exp2_series
from geru_wgpu._templates import render

#: For each binding, the positions of its operands and whether it is writable.
Sharing = tuple[tuple[tuple[int, ...], bool], ...]


class Interface(NamedTuple):
    """What a dispatch passes to its kernel."""

    sharing: Sharing
    #: The positions of the operands that are numbers.
    numbers: list[int]
    #: The names of the other parameters.
    fields: list[str]
    #: Into how many coordinates the kernel takes a number apart.
    divisors: int


class _Declared(NamedTuple):
    #: The bytes in each element of the binding. Below 4, threads share words, and so those are atomic.
    unit: int
    is_writable: bool


def accesses_of(
    spec: KernelSpec, axes: Mapping[int, tuple[int, ...]], written: Collection[int], sharing: Sharing
) -> dict[int, Access]:
    """`axes` has, for each array that the kernel touches, the axes on which it varies."""
    binding_of = {k: number for number, (members, _) in enumerate(sharing) for k in members}
    return {k: Access(spec, k, own, binding_of[k], k in written) for k, own in axes.items()}


def source(
    spec: KernelSpec,
    interface: Interface,
    arrays: Mapping[int, Access],
    passes: Sequence[Pass],
    quirks: Quirks,
    *,
    axes: int,
    uses_subgroups: bool = False,
    is_scan: bool = False,
    unmasked_axis: int | None = None,
    **facts: Any,
) -> str:
    """`axes` is how many coordinates an element has, and `facts` are those that only the family's template uses.

    No tile hangs over the end of `unmasked_axis`.
    """
    is_double, primitives = spec.real == "float64", {primitive for own in passes for primitive in own.primitives}
    return render(
        spec.family,
        spec=spec,
        tile=spec.tile,
        axes=axes,
        divisors=interface.divisors,
        numbers=interface.numbers,
        fields=interface.fields,
        bindings=[_Declared(min(arrays[k].unit for k in own), is_writable) for own, is_writable in interface.sharing],
        arrays=arrays,
        inputs=[arrays[k] for k in spec.inputs if k in arrays],
        state=[arrays[0]] if is_scan else [],
        unmasked_axis=unmasked_axis,
        types={access.dtype for access in arrays.values()},
        is_double=is_double,
        primitives=primitives,
        exp2_series=exp2_series(is_double),
        erfc_fit=erfc_fit(is_double),
        quirks=quirks,
        watches_subnormals=not (quirks.keeps_subnormals or is_double or primitives.isdisjoint(CAREFUL)),
        uses_subgroups=uses_subgroups,
        **{own.name: own for own in passes},
        **facts,
    )
