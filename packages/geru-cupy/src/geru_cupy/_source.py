"""The CUDA C++ of one variant: the templates in the `.cu` files, with its facts and formulas between them."""

from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Any

import numpy as np

from geru.toolkit import Factor, Formula, Product, Program, Tokens, Variant, overlaps_launches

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


def _constants(v: Variant) -> str:
    bounds, divisors = v.counts
    names = ("rank", "across", "down", "stack", "unroll", "vector", "reduced", "ahead")
    flags = ("packed", "ragged", "looped", "even", "snug", "rotated", "halving", "interleaved")
    sizes = {name: getattr(v, name) for name in names}
    sizes |= {
        "operands": len(v.slots),
        "bounds": bounds,
        "divisors": divisors,
        "out": -1 if v.out is None else v.out,
    }
    lines = [
        f"// The variant: {v}.".replace("×", "x"),
        f"using Real = {_TYPES[v.real]};",
        f"using Offset = {'int' if v.walk in ('tiles', 'flat') else 'long long'};",
        f"using Size = {'long long' if v.long else 'int'};",
        *(f"constexpr int {name.upper()} = {size};" for name, size in sizes.items()),
        *(f"constexpr bool {name.upper()} = {getattr(v, name):d};" for name in flags),
        f"#define INDEXED {v.index is not None:d}",
        f"#define STORES_IN_PLACE {v.out is not None and v.store is None:d}",
        f"#define STORES_ELSEWHERE {v.store is not None:d}",
    ]
    return "\n".join(lines) + "\n"


def _listed(numbers: Iterable[int]) -> str:
    return f"List<{', '.join(f'Operand{number}' for number in numbers)}>"


def _operands(v: Variant) -> str:
    def declared(number: int) -> str:
        s = v.slots[number]
        if s.dtype is None:
            return f"Number<{number}>"
        axes, has_unit_stride = sum(1 << axis for axis in s.axes), s.has_unit_stride or s.alignment > 0
        facts = (s.parts, axes, s.by_lane, s.by_turn, s.alignment, s.is_run, has_unit_stride, *s.scaled_by)
        array = f"Array<{number}, {_TYPES[s.dtype]}, {', '.join(map(str, facts)).lower()}>"
        return f"Crosswise<{array}, {s.crosswise_pitch}>" if s.crosswise_pitch else array

    program = v.program
    held = v.inputs_of(program.norms, program.probe, program.main) if v.halving else v.inputs
    lines = [
        *(f"using Operand{number} = {declared(number)};" for number in range(len(v.slots))),
        "using Matrix = Operand0;",
        f"using Inputs = {_listed(held)};",
        f"using Out = {_listed([] if v.out is None else [v.out])};",
        f"using LineOutputs = {_listed(v.line_outputs)};",
        *([] if v.index is None else [f"using SlotsToRead = Operand{v.index};"]),
        *([] if v.store is None else [f"using SlotsToWrite = Operand{v.store};"]),
    ]
    return "\n".join(lines) + "\n"


def _product(product: Product) -> str:
    def facts(axis: int, factor: Factor) -> str:
        return f"Operand{factor.position}, {axis}, {factor.along_depth:d}, {factor.vector}, {factor.conjugated:d}"

    lines = [
        f"constexpr int DEPTH = {product.depth};",
        f"constexpr bool STREAMED = {product.streamed:d};",
        f"#define FACTOR_OF_COLUMNS {facts(0, product.of_columns)}",
        f"#define FACTOR_OF_ROWS {facts(1, product.of_rows)}",
    ]
    return "\n".join(lines) + "\n"


def _tokens(tokens: Tokens, is_in_scratch: bool) -> str:
    """A state in registers has a number as the operands do, so that the formulas can name it."""
    lines = [f"#define IN_SCRATCH {is_in_scratch:d}"]
    lines += [] if is_in_scratch else [f"using Operand{tokens.state} = Number<{tokens.state}>;"]
    aliases = {"state": "State", "target": "Target", "index": "SlotsToRead", "store": "SlotsToWrite"}
    for field, alias in (aliases | {"offsets": "Offsets"}).items():
        position = getattr(tokens, field)
        lines.append(f"#define HAS_{field.upper()} {position is not None:d}")
        lines += [] if position is None else [f"using {alias} = Operand{position};"]
    return "\n".join(lines) + "\n"


def _literal(number: float, real: str) -> str:
    value = np.array(number, real)
    if real == "float32":
        return f"__uint_as_float({value.view(np.uint32).item():#x} /* {number:.9g} */)"
    return f"__longlong_as_double({value.view(np.uint64).item():#x}ULL /* {number:.17g} */)"


def _formula(name: str, formula: Formula, reductions: Sequence[str], v: Variant) -> str:
    def expression(primitive: str, *arguments: Any) -> str:
        leaves = {"input": "held.template input<Operand{}>({})", "total": "totals[{}]", "norm": "norms[{}]"}
        if primitive == "const":
            return f"uniform({_literal(arguments[0], v.real)})"
        if primitive in leaves:
            return leaves[primitive].format(*arguments)
        return f"EACH({'both' if primitive == 'and' else primitive}, {', '.join(f'v{k}' for k in arguments)})"

    def by_term(values: Iterable[str]) -> str:
        return "".join(f"k == {k} ? {value} : " for k, value in enumerate(values)) + "0"

    combined = ("op::fma(p, q, total)" if op == "sum" else f"op::{op}(total, p)" for op in reductions)
    identities = (_literal(Program.identity(op), v.real) for op in reductions)
    lines = [
        f"struct {name} {{",
        f"    static constexpr int RESULTS = {max(1, len(formula.results))}, TERMS = {len(reductions)};",
        f"    using Inputs = {_listed(v.inputs_of(formula))};",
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
    return "\n".join(lines) + "\n"


def _entry(v: Variant, architecture: str) -> str:
    """One parameter holds everything, so that the host packs a launch with one call."""
    # Always state the blocks on an SM, even 1. Otherwise ptxas saves registers by delaying loads, which is slower.
    bounds = f"{v.threads}, {v.resident_blocks or 1}"
    # The kernel may start early. It waits for the one before it, and then lets the next one start up.
    wait = 'asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");'
    lines = [
        "struct Parameters { Arguments args; Geometry g; };",
        f'extern "C" __global__ void __launch_bounds__({bounds}) {v.walk}(const Parameters p) {{',
        *([f"    {wait}"] if overlaps_launches(architecture) else []),
        "    walk(p.args, p.g);",
        "}",
    ]
    return "\n".join(lines) + "\n"


def source(variant: Variant, architecture: str) -> str:
    def read(name: str) -> str:
        return files("geru_cupy").joinpath(f"{name}.cu").read_text(encoding="utf-8")

    program = variant.program
    parts = [*map(read, ("primitives", "access", "grid")), _constants(variant)]
    parts += [read("indexing"), read("memory")]
    if any(slot.crosswise_pitch for slot in variant.slots):
        parts.append(read("crosswise"))
    parts.append(_operands(variant))
    if variant.tokens:
        parts.append(_tokens(variant.tokens, variant.looped))
    parts.append(_formula("Main", program.main, program.reductions, variant))
    if variant.walk in ("lines", "tokens"):
        parts.append(_formula("Norms", program.norms, program.norm_reductions, variant))
        parts.append(_formula("Probe", program.probe, program.probe_reductions, variant))
        parts.append(_formula("Finish", program.finish, (), variant))
        parts.append(read("passes"))
    elif variant.product:
        parts.append(_product(variant.product))
    else:
        parts.append(read("update"))
    return "\n".join([*parts, read(variant.walk), _entry(variant, architecture)])
