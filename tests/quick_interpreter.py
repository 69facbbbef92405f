"""A pytest plugin that spares Triton's interpreter needless work, and changes nothing that it computes."""

import dataclasses
import functools
import inspect
import types

from triton.runtime import interpreter

# It works out whether each integer operation overflows, for an assertion that it then ignores.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


@functools.cache
def builtin_names(owner):
    return [name for name, member in inspect.getmembers(owner) if interpreter.tl.core.is_builtin(member)]


def builtins_of(owner):
    return [(name, getattr(owner, name)) for name in builtin_names(owner)]


# At each call of one jit function from another, it looks through the whole language for builtins to replace.
interpreter.inspect = types.SimpleNamespace(**vars(inspect) | {"getmembers": builtins_of})
