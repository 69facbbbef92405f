"""How a kernel reads and writes one array: how much at a time, and how words become values."""

import itertools

from geru.toolkit import KernelSpec


class Access:
    """The facts that `memory.wgsl` is written in."""

    def __init__(self, spec: KernelSpec, number: int, axes: tuple[int, ...], binding: int, is_written: bool) -> None:
        self.tensor = tensor = spec.tensors[number]
        self.number, self.axes, self.binding, self.is_written = number, axes, binding, is_written
        self.itemsize, self.parts = tensor.itemsize, tensor.parts
        #: The type of each part of an element.
        self.dtype = {"complex64": "float32", "complex128": "float64"}.get(str(tensor.dtype), str(tensor.dtype))
        #: One access moves these bytes, which are these elements, in these words.
        self.bytes = max(tensor.alignment if tensor.alignment >= 4 else 0, tensor.itemsize)
        self.together, self.words = self.bytes // tensor.itemsize, max(1, self.bytes // 4)
        #: How many distinct values a thread holds along each axis, and the row and the element of each access.
        self.rows = spec.tile.rows_per_thread if tensor.per_row else 1
        self.elements = spec.tile.vector if tensor.per_element else 1
        self.accesses = list(itertools.product(range(self.rows), range(0, self.elements, self.together)))

    @property
    def unit(self) -> int:
        """The widest element that its binding may have. WGSL lets a write to part of a vector touch all of it."""
        return self.bytes if self.is_written else max(self.bytes, 4)

    def decoded(self, words: str) -> list[str]:
        """The expressions for the values in the words of one access."""
        size, count = self.itemsize // self.parts, self.together * self.parts
        if size == 8:
            return [f"from_float64({words}[{2 * k}], {words}[{2 * k + 1}])" for k in range(count)]
        if self.dtype == "float16":
            return [f"from_{'upper_' * (k % 2)}float16({words}[{k // 2}])" for k in range(count)]
        return [f"from_{self.dtype}({words}[{k * size // 4}] >> {k * size % 4 * 8})" for k in range(count)]

    def encoded(self, values: str) -> list[str]:
        """The expressions for the words that hold the values of one access."""
        size, each = self.itemsize // self.parts, [f"{values}[{k}]" for k in range(self.together * self.parts)]
        if size == 8:
            return [f"to_float64({value}).{half}" for value in each for half in "xy"]
        words = [each[k : k + 4 // size] for k in range(0, len(each), 4 // size)]
        if self.dtype == "float16" and len(each) > 1:
            return [f"to_two_float16({low}, {high})" for low, high in words]
        return [" | ".join(f"(to_{self.dtype}({v}) << {8 * size * k})" for k, v in enumerate(word)) for word in words]
