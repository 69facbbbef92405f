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
_OVERWRITTEN = {"scaled": 1, "add_outer": 0}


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
    def __init__(self, has_row_dot: bool) -> None:
        self.tape, self._has_row_dot = Tape("", frozenset()), has_row_dot

    def replay(self, formula: Formula, norms: Sequence[Value] = (), totals: Sequence[Value] = ()) -> list[Value]:
        """Norms and totals that are not given stay as leaves."""
        table: dict[str, Any] = {name: functools.partial(apply, name) for name, *_ in formula.instructions}
        table |= {name: functools.partial(self.tape.record, name) for name in LEAVES}
        table |= {name: given.__getitem__ for name, given in [("norm", norms), ("total", totals)] if given}
        return formula.evaluate(table)

    def totals(self, factors: Sequence[Value], reductions: Sequence[str]) -> list[Value]:
        return [self._total(*each) for each in zip(reductions, factors[::2], factors[1::2], strict=True)]

    def _total(self, how: str, value: Value, factor: Value) -> Value:
        if factor.number == self.tape.record("const", 1.0).number:
            return apply(f"row_{how}", value)
        return apply("row_dot", value, factor) if self._has_row_dot else apply("row_sum", value * factor)


@functools.lru_cache(maxsize=256)
def _formulas(program: Program, has_row_dot: bool) -> ArrayProgram[Formula]:
    recorder = _Recorder(has_row_dot)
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


def _in_place(formula: Formula, table: Table) -> Formula:
    """The same formula, in which a primitive overwrites the matrix if it can, and is the last to read it."""
    last_uses, instructions = _last_uses(formula), list(formula.instructions)
    matrix = None  # the number of the value that lies in the matrix's memory
    for n, (name, *arguments) in enumerate(formula.instructions):
        if name == "input" and arguments[0] == A:
            matrix = n
        elif f"{name}_in_place" in table and arguments[_OVERWRITTEN[name]] == matrix and last_uses.get(matrix) == n:
            instructions[n], matrix = (f"{name}_in_place", *arguments), n
    return replace(formula, instructions=tuple(instructions))


def _last_uses(formula: Formula) -> dict[Any, int]:
    """For each value that is no result, the number of the last instruction that reads it."""
    uses = {k: n for n, (name, *used) in enumerate(formula.instructions) if name not in LEAVES for k in used}
    return {k: n for k, n in uses.items() if k not in formula.results}


@functools.lru_cache(maxsize=1024)
def _code(formula: Formula) -> CodeType:
    """One line for each instruction. An array is dropped after its last use, so few are alive at once."""
    dropped = defaultdict(list)
    for k, n in _last_uses(formula).items():
        dropped[n].append(f"v{k}")
    leaves = {"input": "read({})", "norm": "norms[{}]", "total": "totals[{}]", "const": "const_(float('{}'))"}
    lines = ["def function(read, norms, totals):"]
    for n, (name, *arguments) in enumerate(formula.instructions):
        named = ", ".join(f"v{k}" for k in arguments)
        lines.append(f"    v{n} = {leaves[name].format(*arguments) if name in LEAVES else f'{name}_({named})'}")
        lines += [f"    del {variable}" for variable in dropped[n]]
    lines.append(f"    return [{', '.join(f'v{k}' for k in formula.results)}]")
    return compile("\n".join(lines), "<geru formula>", "exec")


def array_functions(program: Program, table: Table, may_overwrite: bool) -> ArrayProgram[Function]:
    """If it may, `whole` works in the matrix that it reads, which saves a temporary and a copy."""

    def function(formula: Formula) -> Function:
        exec(_code(formula), names)
        return names.pop("function")

    names: dict[str, Any] = {f"{name}_": primitive for name, primitive in table.items()}
    formulas = _formulas(program, "row_dot" in table)
    if may_overwrite:
        formulas = formulas._replace(whole=_in_place(formulas.whole, table))
    return ArrayProgram(*map(function, formulas))
