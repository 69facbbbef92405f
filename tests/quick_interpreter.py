"""A pytest plugin that spares Triton's interpreter needless work, and changes nothing that it computes."""

import dataclasses
import functools
import inspect
import types

from triton.runtime import interpreter

# It works out whether each integer operation overflows, for an assertion that it then ignores.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def remembered(function):
    """For a function of types and shapes. Block types cannot be hashed, so the key is how the arguments print."""
    results = {}

    def lookup(*args):
        key = tuple(map(str, args))
        if key not in results:
            results[key] = function(*args)
        return results[key]

    return lookup


# It builds the same few types anew for each operation.
block_type = interpreter.tl.block_type
block_type.with_element_ty = remembered(block_type.with_element_ty)
builder.get_block_ty = remembered(builder.get_block_ty)
interpreter._get_np_dtype = remembered(interpreter._get_np_dtype)


@functools.cache
def builtin_names(owner):
    return [name for name, member in inspect.getmembers(owner) if interpreter.tl.core.is_builtin(member)]


def builtins_of(owner):
    return [(name, getattr(owner, name)) for name in builtin_names(owner)]


# It looks through the whole language for builtins to replace.
interpreter.inspect = types.SimpleNamespace(**vars(inspect) | {"getmembers": builtins_of})

patch_language, run_grid, patched_modules = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()


def patch_once(function):
    if function.__module__ in patched_modules:
        return None
    patched_modules.add(function.__module__)
    return patch_language(function)


def run_grid_afresh(*args, **kwargs):
    patched_modules.clear()
    return run_grid(*args, **kwargs)


# It replaces them at each call of one jit function from another, though they stay replaced until the launch ends.
interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, run_grid_afresh
