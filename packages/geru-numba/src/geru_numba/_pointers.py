"""What the driver needs beyond Python: memory by its address, atomic words, and calling code by its address."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from geru_numba._mode import write_exchange

WORDS = types.CPointer(types.int64)
_WORD = ir.IntType(64)


def _pointer(builder: Any, address: Any, pointee: Any = _WORD) -> Any:
    return builder.inttoptr(address, pointee.as_pointer())


@intrinsic
def words_at(typing: Any, address: Any, first: Any) -> Any:
    """The words at an address, from the first one on."""
    return WORDS(types.int64, types.int64), lambda _, builder, __, given: builder.gep(
        _pointer(builder, given[0]), [given[1]]
    )


@intrinsic
def integer_at(typing: Any, address: Any, size: Any) -> Any:
    """An integer of 4 or 8 bytes, at any alignment."""

    def write(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        narrow = builder.sext(builder.load(_pointer(builder, given[0], ir.IntType(32)), align=1), _WORD)
        start = builder.block
        with builder.if_then(builder.icmp_signed("==", given[1], _WORD(8))):
            wide, branch = builder.load(_pointer(builder, given[0]), align=1), builder.block
        value = builder.phi(_WORD)
        value.add_incoming(narrow, start)
        value.add_incoming(wide, branch)
        return value

    return types.int64(types.int64, types.int64), write


@intrinsic
def fetch_and_add(typing: Any, address: Any, amount: Any) -> Any:
    """Add to the word at an address, atomically, and return what it was."""
    return types.int64(types.int64, types.int64), lambda _, builder, __, given: builder.atomic_rmw(
        "add", _pointer(builder, given[0]), given[1], "acq_rel"
    )


@intrinsic
def exchange(typing: Any, address: Any, value: Any) -> Any:
    """Replace the word at an address, atomically, and return what it was."""
    return types.int64(types.int64, types.int64), lambda _, builder, __, given: builder.atomic_rmw(
        "xchg", _pointer(builder, given[0]), given[1], "acq_rel"
    )


@intrinsic
def read_shared(typing: Any, address: Any) -> Any:
    """A word that other threads write."""
    return types.int64(types.int64), lambda _, builder, __, given: builder.load_atomic(
        _pointer(builder, given[0]), "acquire", 8
    )


@intrinsic
def exchange_mode(typing: Any, mode: Any) -> Any:
    """Replace this thread's floating-point mode, and return what it was."""
    return types.int64(types.int64), lambda _, builder, __, given: write_exchange(builder, given[0])


def _call(context: Any, builder: Any, signature: Any, given: Any) -> None:
    code, *arguments = given
    function = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(_pointer(builder, code, function), arguments)


@intrinsic
def call_tile(typing: Any, code: Any, outer: Any, inner: Any, addresses: Any, arrays: Any) -> Any:
    return types.none(types.int64, types.int64, types.int64, WORDS, WORDS), _call


@intrinsic
def call_driver(typing: Any, code: Any, job: Any, frame: Any) -> Any:
    return types.none(types.int64, types.int64, types.int64), _call


@intrinsic
def call_without_arguments(typing: Any, code: Any) -> Any:
    return types.none(types.int64), _call
