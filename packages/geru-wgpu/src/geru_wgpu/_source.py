"""The WGSL of one dispatch: the templates in `wgsl/`, filled in with a variant's facts and formulas."""

from dataclasses import replace
from typing import NamedTuple

from geru.toolkit import Variant
from geru_wgpu._access import Access
from geru_wgpu._formula import CAREFUL, Pass
from geru_wgpu._grids import RIM_THREADS, Grid
from geru_wgpu._pieces import axes_of, written_by
from geru_wgpu._quirks import Quirks
from geru_wgpu._series import erfc_fit, exp2_series
from geru_wgpu._templates import render

#: For each binding, the positions of its operands and whether it is writable.
Sharing = tuple[tuple[tuple[int, ...], bool], ...]


class _Declared(NamedTuple):
    #: The bytes in each element of the binding. Below 4, threads share words, and so those are atomic.
    unit: int
    is_writable: bool


def _one_element_each(v: Variant) -> Variant:
    slots = tuple(replace(slot, alignment=0) for slot in v.slots)
    return replace(v, across=RIM_THREADS, down=1, unroll=1, vector=1, slots=slots)


def source(
    variant: Variant, grid: Grid, sharing: Sharing, numbers: list[int], fields: list[str], quirks: Quirks
) -> str:
    """`numbers` has the positions of the operands that are numbers, and `fields` the names of the other parameters."""
    v = _one_element_each(variant) if grid.is_rim else variant
    program, is_double = v.program, v.real == "float64"
    binding_of = {k: number for number, (members, _) in enumerate(sharing) for k in members}
    arrays = {k: Access(v, k, axes, binding_of[k], k in written_by(v)) for k, axes in axes_of(v).items()}
    formulas = {
        "norms": (program.norms, program.norm_reductions),
        "probe": (program.probe, program.probe_reductions),
        "main": (program.main, program.reductions),
        "finish": (program.finish, ()),
    }
    passes = {name: Pass(name, *own, v, arrays, quirks) for name, own in formulas.items()}
    primitives = {instruction[0] for formula, _ in formulas.values() for instruction in formula.instructions}
    line_start, line_end = (v.across, v.threads) if v.reduced else (1, v.across)
    return render(
        "rim" if grid.is_rim else v.walk,
        v=v,
        width=variant.vector,
        axes=v.rank + (v.index is not None) + (v.store is not None),
        divisors=len(grid.divisors),
        numbers=numbers,
        fields=fields,
        bindings=[_Declared(min(arrays[k].unit for k in members), is_writable) for members, is_writable in sharing],
        arrays=arrays,
        inputs=[arrays[k] for k in v.inputs if k in arrays],
        line_outputs=[arrays[k] for k in v.line_outputs],
        types={access.dtype for access in arrays.values()},
        is_double=is_double,
        primitives=primitives,
        exp2_series=exp2_series(is_double),
        erfc_fit=erfc_fit(is_double),
        quirks=quirks,
        watches_subnormals=not (quirks.keeps_subnormals or is_double or primitives.isdisjoint(CAREFUL)),
        most_terms=max(1, *(len(own.reductions) for own in passes.values())),
        shares=sorted({(how, own.lines) for own in passes.values() for how in own.reductions}),
        line_start=line_start,
        line_end=line_end,
        uses_subgroups=v.walk == "lines" and line_start < line_end <= quirks.subgroup_threads,
        **passes,
    )
