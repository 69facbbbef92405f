"""One of core's formulas as WGSL statements."""

import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from geru.toolkit import Formula, KernelSpec, Program
from geru_wgpu._access import Access
from geru_wgpu._quirks import Quirks

#: The primitives that round, and that a compiler could merge with the arithmetic that follows.
_ROUNDED = {"add", "sub", "mul", "div", "fma", "rcp", "rsqrt", "exp2", "erf"}
#: The primitives of which `subnormals.wgsl` has a careful form.
CAREFUL = {"add", "sub", "mul", "fma"}

#: A row or an element of a fragment: a constant, or the name of a loop's variable.
Index = int | str


class Pass:
    """The facts that `passes.wgsl` is written in.

    Only a formula that sums rows, or reads such sums, has a `reduced_axis`. With none, each element has its own totals.
    """

    def __init__(
        self,
        name: str,
        formula: Formula,
        spec: KernelSpec,
        arrays: Mapping[int, Access],
        quirks: Quirks,
        reductions: tuple[str, ...] = (),
        reduced_axis: int | None = None,
    ) -> None:
        self.name, self.results, self.reductions, self.reduced_axis = name, formula.results, reductions, reduced_axis
        self._real, self._arrays = spec.real, arrays
        # A state that a scan carries in registers is past the last operand, and is held where the matrix would be.
        carried = "input", len(spec.tensors)
        self._instructions = [("input", 0, own[2]) if own[:2] == carried else own for own in formula.instructions]
        self.primitives = {instruction[0] for instruction in formula.instructions}
        #: So many of the results are values to be written. Then come two for each term.
        self.values = len(self.results) - 2 * len(reductions)
        counts = [spec.tile.vector, spec.tile.rows_per_thread]
        along, across = (1, 0) if reduced_axis else (0, 1)
        if name == "norms":  # they are the same for each of the caller's rows
            counts[across] = 1
        if name == "finish":  # it is the same all along one of the caller's rows
            counts[along] = 1
        self.elements, self.rows = counts
        #: For each term, a thread has a total for each of the caller's rows that it has a part in.
        self.totals = counts[across]

        #: For each instruction, whether it differs between rows, and between elements.
        self._varies: list[tuple[bool, bool]] = []
        #: The instructions that follow from a division, if the driver's fma would spoil its correction.
        self._after_division: set[int] = set()
        for number, (primitive, *arguments) in enumerate(self._instructions):
            if primitive == "input":
                tensor = spec.tensors[arguments[0]]
                self._varies.append((tensor.per_row, tensor.per_element))
            elif primitive in ("total", "norm", "const"):
                self._varies.append((reduced_axis != 1, reduced_axis != 0) if primitive == "total" else (False, False))
            else:
                per_row, per_element = zip(*(self._varies[k] for k in arguments), strict=True)
                self._varies.append((any(per_row), any(per_element)))
                if not quirks.fuses_fma and (primitive == "div" or self._after_division.intersection(arguments)):
                    self._after_division.add(number)

    def coords(self, way: str) -> list[tuple[Index, Index]]:
        """The rows and elements that are written out. The "careful" way is a loop, so it has just its variables."""
        if way == "careful":
            return [("row", "element")]
        return list(itertools.product(range(self.rows), range(self.elements)))

    def value(self, number: int, row: Index, element: Index) -> str:
        """The name of an instruction's value. What elements share has one name, and is worked out once."""
        row, element = self._own(number, row, element)
        return f"v{number}_{row}_{element}"

    def _own(self, number: int, row: Index, element: Index) -> tuple[Index, Index]:
        per_row, per_element = self._varies[number]
        return row if per_row else 0, element if per_element else 0

    def statements(self, way: str) -> Iterator[str]:
        """`way` is "op", or "careful" for a thread that has read a subnormal number."""
        for number in range(len(self._instructions)):
            for coord in dict.fromkeys(self._own(number, *coord) for coord in self.coords(way)):
                yield f"let {self.value(number, *coord)} = {self._expression(number, way, *coord)};"

    def _expression(self, number: int, way: str, row: Index, element: Index) -> str:
        primitive, *arguments = self._instructions[number]
        k = arguments[0]
        match primitive:
            case "const":
                return self._constant(k)
            case "input" if k in self._arrays:
                return f"held.operand{k}[{row}][{element}][{arguments[1]}]"
            case "input":
                return f"given.number{k}"
            case "total" if self.reduced_axis is None:
                return f"totals[{k}][{row}][{element}]"
            case "total":
                return f"totals[{k}][{element if self.reduced_axis else row}]"
            case "norm":
                return f"norms[{k}][0]"
        if primitive == "fma" and number in self._after_division:
            way = "residual"

        # Each rounded value is hidden from the compiler, which would turn `(v + c) - c` into `v`. That costs an
        # instruction. The addend of an fma needs none, so a plain update has none for each element.
        names = [self.value(k, row, element) for k in arguments]
        for position, k in enumerate(arguments):
            if self._instructions[k][0] in _ROUNDED and (primitive, position) != ("fma", 2):
                names[position] = f"opaque({names[position]})"
        return f"{way if primitive in CAREFUL else 'op'}_{primitive}({', '.join(names)})"

    def identity(self, k: int) -> str:
        return self._constant(Program.identity(self.reductions[k]))

    def _constant(self, number: float) -> str:
        with np.errstate(over="ignore"):
            value = np.array(number, self._real)
        bits = value.view(f"u{value.itemsize}").item()
        return f"constant({bits:#x}{'lu' if value.itemsize == 8 else 'u'} /* {number:.9g} */)"
