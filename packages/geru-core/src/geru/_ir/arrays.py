"""A program for whole arrays, where a sum along each row is one more primitive, as Python functions."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import CodeType
from typing import Any, Generic, NamedTuple, TypeVar

from geru._base.positions import A
from geru._ir.program import Program
from geru._ir.tape import LEAVES, Formula, Tape, Value, apply

Table = Mapping[str, Callable[..., Any]]
#: `function(read, norms, totals)` gives the results of a formula. `read(position)` gives an operand.
Function = Callable[[Callable[[int], Any], Sequence[Any], Sequence[Any]], list[Any]]
Pass = TypeVar("Pass", Formula, Function)
#: The primitives that a table may also have "in_place", each with the number of the argument that it then overwrites.
_OVERWRITTEN = {"scaled": 1} | dict.fromkeys(
    ["add_outer", "add_product", "add", "mul", "min", "max", "rectified", "times_sigmoid", "tanh"], 0
)
#: The primitives that take what a table's "number" gives, each with the number of the argument that may be such.
_TAKE_A_NUMBER = {"scaled": 0} | dict.fromkeys(["add_outer", "add_product", "add", "mul", "min", "max"], 1)


class ArrayProgram(NamedTuple, Generic[Pass]):
    """The passes of a program. The new matrix, if there is one, is the first result of `main` and of `whole`."""

    #: For rows that are cut into parts: the totals of one part, pass by pass, and then the values of the row outputs.
    norms: Pass
    probe: Pass
    finish: Pass
    main: Pass
    #: For whole rows: the values of the row outputs, and then on a deferred matrix the token's update. The passes are
    #: one, so what they share is worked out once.
    whole: Pass
    #: On a deferred matrix, the state with one more pending update applied.
    loop: Pass


class _Recorder:
    def __init__(self, has_row_dot: bool, adds_product: bool) -> None:
        self.tape, self._has_row_dot, self._adds_product = Tape("", frozenset()), has_row_dot, adds_product

    def replay(self, formula: Formula, norms: Sequence[Value] = (), totals: Sequence[Value] = ()) -> list[Value]:
        """Norms and totals that are not given stay as leaves."""
        table: dict[str, Any] = {name: functools.partial(apply, name) for name, *_ in formula.instructions}
        table |= {name: functools.partial(self.tape.record, name) for name in LEAVES}
        table |= {name: given.__getitem__ for name, given in [("norm", norms), ("total", totals)] if given}
        if self._adds_product:
            table["add_outer"] = self._add_product
        return formula.evaluate(table)

    def _add_product(self, old: Value, alpha: Value, one: Value, product: Value) -> Value:
        """The totals are then the two factors, in place of their product."""
        return apply("add_product", old, alpha, self.tape.record("total", 0), self.tape.record("total", 1))

    def totals(self, factors: Sequence[Value], reductions: Sequence[str]) -> list[Value]:
        return [self._total(*each) for each in zip(reductions, factors[::2], factors[1::2], strict=True)]

    def _total(self, how: str, value: Value, factor: Value) -> Value:
        if factor.number == self.tape.record("const", 1.0).number:
            return apply(f"row_{how}", value)
        return apply("row_dot", value, factor) if self._has_row_dot else apply("row_sum", value * factor)


@functools.lru_cache(maxsize=256)
def _formulas(program: Program, has_row_dot: bool, adds_product: bool) -> ArrayProgram[Formula]:
    recorder = _Recorder(has_row_dot, adds_product)
    formula, replay, totals = recorder.tape.formula, recorder.replay, recorder.totals
    matrices = len(program.main.results) - 2 * len(program.reductions)

    def main(norms: Sequence[Value] = (), probed: Sequence[Value] = ()) -> tuple[list[Value], list[Value]]:
        results = replay(program.main, norms, probed)
        return results[:matrices], totals(results[matrices:], program.reductions)

    norms = totals(replay(program.norms), program.norm_reductions)
    probed = totals(replay(program.probe, norms), program.probe_reductions)
    matrix, reduced = main(norms, probed)
    return ArrayProgram(
        norms=formula(norms),
        probe=formula(totals(replay(program.probe), program.probe_reductions)),
        main=formula(value for values in main() for value in values),
        finish=program.finish,
        whole=formula([*matrix, *replay(program.finish, totals=reduced), *replay(program.append, norms, probed)]),
        loop=program.loop,
    )


def _in_place(formula: Formula, table: Table, may_overwrite: bool) -> Formula:
    """The same formula, in which a primitive overwrites a matrix if it can, and is the last to read it."""
    last_uses, instructions = _last_uses(formula), list(formula.instructions)
    # These are the numbers of the values that have the size of the matrix, and of those that may be overwritten.
    full: set[int] = set()
    own: set[int] = set()
    for n, (name, *arguments) in enumerate(formula.instructions):
        if name in LEAVES:
            if name == "input" and arguments[0] == A:
                full, own = full | {n}, own | {n} if may_overwrite else own
        elif full.intersection(arguments) and not name.startswith("row_"):
            full.add(n)
            old = arguments[_OVERWRITTEN[name]] if f"{name}_in_place" in table else None
            if old in own and last_uses.get(old) == n:
                instructions[n] = (f"{name}_in_place", *arguments)
            elif name in ("scaled", "conj"):  # which may give the very memory that they are given
                continue
            own.add(n)
    return replace(formula, instructions=tuple(instructions))


def _last_uses(formula: Formula) -> dict[Any, int]:
    """For each value that is no result, the number of the last instruction that reads it."""
    uses = {k: n for n, (name, *used) in enumerate(formula.instructions) if name not in LEAVES for k in used}
    return {k: n for k, n in uses.items() if k not in formula.results}


@functools.lru_cache(maxsize=1024)
def _code(formula: Formula, numbers: frozenset[int] | None) -> CodeType:
    """One line for each instruction. An array is dropped after its last use, so few are alive at once.

    Constants, and the inputs at the positions in `numbers`, are loaded only for a primitive that needs an array. With
    None they all come loaded.
    """

    def named(k: int, may_be_number: bool = False) -> str:
        name, first, *_ = formula.instructions[k]
        is_number = numbers is not None and (name == "const" or (name == "input" and first in numbers))
        return f"load_(v{k})" if is_number and not may_be_number else f"v{k}"

    dropped = defaultdict(list)
    for k, n in _last_uses(formula).items():
        dropped[n].append(f"v{k}")
    constant = "const_(float('{}'))" if numbers is None else "number_(float('{}'))"
    leaves = {"input": "read({})", "norm": "norms[{}]", "total": "totals[{}]", "const": constant}
    lines = ["def function(read, norms, totals):"]
    for n, (name, *arguments) in enumerate(formula.instructions):
        if name in LEAVES:
            lines.append(f"    v{n} = {leaves[name].format(*arguments)}")
        else:
            place = _TAKE_A_NUMBER.get(name.removesuffix("_in_place"))
            lines.append(f"    v{n} = {name}_({', '.join(named(k, j == place) for j, k in enumerate(arguments))})")
        lines += [f"    del {variable}" for variable in dropped[n]]
    lines.append(f"    return [{', '.join(map(named, formula.results))}]")
    return compile("\n".join(lines), "<geru formula>", "exec")


def array_functions(
    program: Program, table: Table, numbers: frozenset[int], adds_product: bool, may_overwrite: bool
) -> ArrayProgram[Function]:
    """The passes, as functions.

    Args:
        numbers: The positions of the inputs that are numbers.
        adds_product: Whether the call has factors, and "add_product" is to take them as they are.
        may_overwrite: Whether `whole` may work in the matrix that it reads, which saves a temporary and a copy.
    """

    def function(formula: Formula) -> Function:
        exec(_code(formula, numbers if "number" in table else None), names)
        return names.pop("function")

    names: dict[str, Any] = {f"{name}_": primitive for name, primitive in table.items()}
    formulas = _formulas(program, "row_dot" in table, adds_product)
    whole, main = _in_place(formulas.whole, table, may_overwrite), _in_place(formulas.main, table, False)
    return ArrayProgram(*map(function, formulas._replace(whole=whole, main=main)))
