"""Reading and writing the slots of some entries, in the arrays of a deferred matrix."""

from typing import Any, NamedTuple

from geru._ir.arrays import Table


class Slots(NamedTuple):
    """`numbers` has each entry's slot, or is None if that is its own. `axis` is that of an array's slots."""

    table: Table
    numbers: Any
    is_used: Any

    def read(self, array: Any, axis: int = 0) -> Any:
        """An entry that is not used reads zeros."""
        if self.numbers is None:
            return array
        return self.table["gather"](*self._in(array, axis)).swapaxes(0, axis)

    def write(self, array: Any, value: Any, is_wanted: Any, axis: int = 0) -> None:
        """The elements that are not wanted keep their bits."""
        if self.table["largest"](is_wanted, 1):
            own = self.read(array, axis)
            self.table["store_where"](own, value, is_wanted)
            self.put_back(array, own, axis)

    def put_back(self, array: Any, own: Any, axis: int = 0) -> None:
        """`own` is what `read` gave, and has been changed since."""
        if self.numbers is not None:
            self.table["scatter"](*self._in(array, axis), own.swapaxes(0, axis))

    def _in(self, array: Any, axis: int) -> tuple[Any, Any, Any]:
        return array.swapaxes(0, axis), self.numbers.reshape(-1), self.is_used.reshape(-1, *[1] * (array.ndim - 1))
