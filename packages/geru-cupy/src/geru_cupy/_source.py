"""The CUDA C++ of one kernel: the templates in the `.cu` files, with its spec's facts and formulas between them."""

from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from geru.toolkit import (
    ACCEPT_AT,
    APPEND_AT,
    DRAFT,
    READ_AT,
    BufferSpec,
    Deferral,
    FactorSpec,
    Formula,
    GerSpec,
    KernelSpec,
    Program,
    RankKSpec,
    RecurrentSpec,
    TensorSpec,
    Tokens,
    supports_pdl,
)

_TYPES = {
    "float8_e4m3fn": "E4M3",
    "float8_e5m2": "E5M2",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "complex64": "float",
    "complex128": "double",
    "int8": "signed char",
    "int32": "int",
    "int64": "long long",
}


def source(spec: KernelSpec, architecture: str) -> str:
    """The whole of what NVRTC compiles. Its entry function has the name of the spec's family."""
    return "\n".join([*_FAMILIES[spec.family](spec), _entry(spec, architecture)])


def _ger(spec: GerSpec) -> list[str]:
    return [
        *_prelude(spec, offset_type="int"),
        _constants(UNALIGNED=spec.unaligned, ROTATED=spec.rotated) + _macros(FLAT=spec.flat),
        *([_read("transpose")] if any(tensor.shared_pitch for tensor in spec.tensors) else []),
        _operands(spec, spec.inputs),
        _formula("Main", spec.program.main, spec.program.reductions, spec),
        _read("ger"),
    ]


def _recurrent(spec: RecurrentSpec) -> list[str]:
    program, deferral = spec.program, spec.tokens and spec.tokens.deferral
    # After a reduce-scatter a thread finishes only some of its rows, and loads the inputs of `finish` for just those.
    finish = [program.finish] * (spec.reduce_scatter_width == 1)
    held = spec.inputs_of(program.norms, program.probe, program.main, program.append, *finish)
    return [
        *_prelude(spec, offset_type="long long"),
        _constants(
            REDUCED_AXIS=spec.reduced_axis,
            GROUPS_PER_BLOCK=spec.groups_per_block,
            SCATTER_WIDTH=spec.reduce_scatter_width,
            PREFETCH_DISTANCE=spec.prefetch_distance,
            LOOPED=spec.looped,
            EVEN=spec.even,
            STATIC_N=spec.static_n,
        ),
        "" if spec.null_slot is None else f"#define NULL_SLOT {spec.null_slot}",
        _macros(SCAN=spec.tokens is not None, INDEXED=spec.index is not None),
        _operands(spec, held) + f"using RowOutputs = {_listed(spec.row_outputs)};\n",
        _scan_operands(spec.tokens, spec.looped) if spec.tokens else _step_operands(spec),
        _formula("Main", program.main, program.reductions, spec),
        _formula("Norms", program.norms, program.norm_reductions, spec),
        _formula("Probe", program.probe, program.probe_reductions, spec),
        _formula("Finish", program.finish, (), spec),
        _macros(DEFERRED=deferral is not None),
        _read("row_sums"),
        _read("recurrent"),
        *(_deferred(spec, deferral) if deferral else []),
    ]


def _deferred(spec: RecurrentSpec, deferral: Deferral) -> list[str]:
    at, kinds = deferral.at, ("append", "write", "draft", "fold", "peek")
    named = at.pending._asdict() | {"row_counts": at.row_counts, "column_counts": at.column_counts}
    named |= {f"new_{name}": k for name, k in at.new._asdict().items()} if at.new else {}
    return [
        _constants(DRAFT=DRAFT, CAPACITY=deferral.capacity, IS_STEP=deferral.is_step),
        _constants(**{f"IS_{kind.upper()}": kind == deferral.kind for kind in kinds}),
        _macros(APPENDS=at.new is not None) + _aliases_in_title_case(named),
        _formula("Loop", spec.program.loop, (), spec),
        _formula("Append", spec.program.append, (), spec),
        _read("deferred"),
    ]


def _step_operands(spec: RecurrentSpec) -> str:
    return (
        _constants(OUT=-1 if spec.out is None else spec.out)
        + _macros(STORES_IN_PLACE=spec.out is not None and spec.store is None, STORES_ELSEWHERE=spec.store is not None)
        + _aliases(SlotsToRead=spec.index, SlotsToWrite=spec.store)
    )


def _scan_operands(tokens: Tokens, is_in_scratch: bool) -> str:
    """A state in registers has a number as the operands do, so that the formulas can name it."""
    optional = {"TARGET": tokens.target, "INDEX": tokens.index, "STORE": tokens.store, "OFFSETS": tokens.offsets}
    optional |= {"ACCEPTED": tokens.accepted, "STORE_WIDTH": tokens.store_width}
    return (
        _macros(IN_SCRATCH=is_in_scratch, **{f"HAS_{name}": k is not None for name, k in optional.items()})
        + ("" if is_in_scratch else f"using Operand{tokens.state} = Number<{tokens.state}>;\n")
        + _aliases(State=tokens.state, Target=tokens.target, Offsets=tokens.offsets)
        + _aliases(SlotsToRead=tokens.index, SlotsToWrite=tokens.store)
        + _aliases(Accepted=tokens.accepted, IndexWidth=tokens.index_width, StoreWidth=tokens.store_width)
        + _macros(STORES_LAST=tokens.stores_last)
    )


def _rank_k(spec: RankKSpec) -> list[str]:
    def facts(axis: int, factor: FactorSpec) -> str:
        return f"Operand{factor.position}, {axis}, {factor.k_major:d}, {factor.vector}, {factor.conjugated:d}"

    return [
        *_prelude(spec, offset_type="long long"),
        _constants(
            TILE_K=spec.tile_k, PREFETCH_DISTANCE=spec.prefetch_distance, LOOPED=spec.looped, STREAMED=spec.streamed
        ),
        _operands(spec, spec.inputs),
        _macros(MAY_SKIP=spec.skipped_by is not None) + _aliases(SkippedBy=spec.skipped_by),
        _joined(f"#define FACTOR_N {facts(0, spec.factor_n)}", f"#define FACTOR_M {facts(1, spec.factor_m)}"),
        _formula("Main", spec.program.main, spec.program.reductions, spec),
        _read("rank_k"),
    ]


def _buffer(spec: BufferSpec) -> list[str]:
    is_read, is_accept, program = spec.kind == "read", spec.kind == "accept", spec.program
    named = {"counts": READ_AT.counts, "result": READ_AT.result} if is_read else APPEND_AT._asdict()
    if is_accept:
        named = {name: k for name, k in ACCEPT_AT._asdict().items() if name not in ("out", "index")}
    return [
        *_prelude(spec, offset_type="long long"),
        _constants(OF_COLUMNS=sum(1 << k for k in spec.of_columns), HAS_UPDATE=spec.kind == "append", DRAFT=DRAFT),
        _macros(IS_READ=is_read, IS_ACCEPT=is_accept, HAS_INDEX=spec.index is not None),
        _macros(COUNTS_ARE_A_NUMBER=is_accept and spec.tensors[ACCEPT_AT.counts].dtype is None),
        _operands(spec, ()) + _aliases_in_title_case(named) + _aliases(Slots=spec.index),
        _formula("Main", program.main, (), spec),
        _formula("Loop", program.loop, (), spec),
        _formula("Finish", program.finish, (), spec),
        _read("buffer"),
    ]


#: For each family, the parts of its source. They end with a device function `run_block`, which `_entry` calls.
_FAMILIES: dict[str, Callable[[Any], list[str]]] = {
    "ger": _ger,
    "recurrent": _recurrent,
    "rank_k": _rank_k,
    "buffer": _buffer,
}


def _prelude(spec: KernelSpec, offset_type: str) -> list[str]:
    """The templates that all families share, and the facts that those need."""
    tile, (bounds, divisors) = spec.tile, spec.counts
    types = _joined(
        f"// The kernel: {spec}.".replace("×", "x"),
        f"using Real = {_TYPES[spec.real]};",
        f"using Offset = {offset_type};",
        f"using Size = {'long long' if spec.int64_indexing else 'int'};",
    )
    constants = _constants(
        RANK=spec.rank,
        OPERANDS=len(spec.tensors),
        BOUNDS=bounds,
        DIVISORS=divisors,
        BLOCK_THREADS=spec.threads,
        THREADS_N=tile.threads_n,
        THREADS_M=tile.threads_m,
        ROWS_PER_THREAD=tile.rows_per_thread,
        VECTOR=tile.vector,
        VECTORIZED=tile.vectorized,
    )
    return [*map(_read, ("primitives", "access", "grid")), types + constants, *map(_read, ("indexing", "memory"))]


def _operands(spec: KernelSpec, inputs: Iterable[int]) -> str:
    """A type for each operand. `inputs` are the positions of those that a thread loads together for its tile."""

    def declared(number: int, t: TensorSpec) -> str:
        if t.dtype is None:
            return f"Number<{number}>"
        axes, has_unit_stride = sum(1 << axis for axis in t.axes), t.has_unit_stride or t.alignment > 0
        facts = (t.parts, axes, t.per_element, t.per_row, t.alignment, t.is_contiguous, has_unit_stride, *t.scaled_by)
        array = f"Array<{number}, {_TYPES[t.dtype]}, {', '.join(map(str, facts)).lower()}>"
        return f"Transposed<{array}, {t.shared_pitch}>" if t.shared_pitch else array

    return _joined(
        *(f"using Operand{number} = {declared(number, tensor)};" for number, tensor in enumerate(spec.tensors)),
        "using Matrix = Operand0;",
        f"using Inputs = {_listed(inputs)};",
        f"using Out = {_listed([] if spec.out is None else [spec.out])};",
    )


def _literal(number: float, real: str) -> str:
    value = np.array(number, real)
    if real == "float32":
        return f"__uint_as_float({value.view(np.uint32).item():#x} /* {number:.9g} */)"
    return f"__longlong_as_double({value.view(np.uint64).item():#x}ULL /* {number:.17g} */)"


def _formula(name: str, formula: Formula, reductions: Sequence[str], spec: KernelSpec) -> str:
    """A struct that evaluates the formula, and says how to combine its terms along a row."""

    def expression(primitive: str, *arguments: Any) -> str:
        leaves = {"input": "held.template input<Operand{}>({})", "total": "totals[{}]", "norm": "norms[{}]"}
        if primitive == "const":
            return f"uniform({_literal(arguments[0], spec.real)})"
        if primitive in leaves:
            return leaves[primitive].format(*arguments)
        return f"EACH({'both' if primitive == 'and' else primitive}, {', '.join(f'v{k}' for k in arguments)})"

    def by_term(values: Iterable[str]) -> str:
        return "".join(f"k == {k} ? {value} : " for k, value in enumerate(values)) + "0"

    combined = ("op::fma(p, q, total)" if op == "sum" else f"op::{op}(total, p)" for op in reductions)
    identities = (_literal(Program.identity(op), spec.real) for op in reductions)
    lines = [
        f"struct {name} {{",
        f"    static constexpr int RESULTS = {max(1, len(formula.results))}, TERMS = {len(reductions)};",
        f"    using Inputs = {_listed(spec.inputs_of(formula))};",
        "    template <class Held, class Totals, class Values>",
        "    static __device__ void evaluate(const Held& held, const Grid<Real>* norms, Totals totals,",
        "                                    Values* results) {",
        *(f"        const auto v{n} = {expression(*i)};" for n, i in enumerate(formula.instructions)),
        *(f"        results[{k}] = v{n};" for k, n in enumerate(formula.results)),
        "    }",
        f"    static __device__ Real combine(int k, Real total, Real p, Real q) {{ return {by_term(combined)}; }}",
        f"    static __device__ Real identity(int k) {{ return {by_term(identities)}; }}",
        "};",
    ]
    return _joined(*lines)


def _entry(spec: KernelSpec, architecture: str) -> str:
    """One parameter holds everything, so that the host hands the driver a single buffer."""
    # Always state the blocks on an SM, even 1. Otherwise ptxas saves registers by delaying loads, which is slower.
    bounds = f"{spec.threads}, {spec.min_blocks_per_sm or 1}"
    # The kernel may start early. It waits for the one before it, and then lets the next one start up.
    wait = 'asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");'
    return _joined(
        "struct Parameters { Arguments args; LaunchArgs sizes; };",
        f'extern "C" __global__ void __launch_bounds__({bounds}) {spec.family}(const Parameters p) {{',
        *([f"    {wait}"] if supports_pdl(architecture) else []),
        "    run_block(p.args, p.sizes);",
        "}",
    )


def _read(name: str) -> str:
    return files("geru_cupy").joinpath(f"{name}.cu").read_text(encoding="utf-8")


def _joined(*lines: str) -> str:
    return "".join(f"{line}\n" for line in lines)


def _constants(**values: int) -> str:
    return _joined(*(f"constexpr {type(value).__name__} {name} = {value:d};" for name, value in values.items()))


def _macros(**flags: bool) -> str:
    """For the flags that `#if` tests, as the code that they leave out would not compile."""
    return _joined(*(f"#define {name} {flag:d}" for name, flag in flags.items()))


def _aliases(**positions: int | None) -> str:
    """A name for each of those operands that the kernel has."""
    return _joined(*(f"using {name} = Operand{k};" for name, k in positions.items() if k is not None))


def _aliases_in_title_case(positions: dict[str, int]) -> str:
    return _aliases(**{name.title().replace("_", ""): k for name, k in positions.items()})


def _listed(numbers: Iterable[int]) -> str:
    return f"List<{', '.join(f'Operand{number}' for number in numbers)}>"
