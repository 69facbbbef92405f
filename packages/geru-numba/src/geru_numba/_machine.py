"""From LLVM's text to code that can be called, kept on disk in between."""

import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from geru import Unsupported
from geru.plugin import cached

IS_X86 = llvm.get_process_triple().startswith("x86")
_IS_ARM = llvm.get_process_triple().startswith(("aarch64", "arm64"))

#: By key, the address of the code that is loaded. Core compiles in one thread at a time.
_loaded: dict[str, int] = {}


@functools.cache
def _processor() -> tuple[str, str]:
    """The processor's name and its features, or what Numba's settings put in their place.

    In Numba the name "generic" also turns all features off, so that other machines can share its cache. Here the
    features are part of the cache's key, so they stay on.
    """
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    return name, os.environ.get("NUMBA_CPU_FEATURES", llvm.get_host_cpu_features().flatten())


def check_processor() -> None:
    """Without fused multiply and add, each element would call the C library. Only old x86 processors lack it."""
    if not (IS_X86 or _IS_ARM):
        raise Unsupported("the processor is neither x86-64 nor ARM64")
    if IS_X86 and "+fma" not in _processor()[1].split(","):
        if llvm.get_host_cpu_features().get("fma"):
            raise Unsupported("NUMBA_CPU_FEATURES leaves out fused multiply and add; add +fma to it, or unset it")
        raise Unsupported("the processor has no fused multiply and add")


def converts_float16() -> bool:
    """Whether the processor has instructions that convert to and from float16."""
    return "+f16c" in _processor()[1].split(",") or _IS_ARM


def has_avx512() -> bool:
    return "+avx512f" in _processor()[1].split(",")


@functools.cache
def fingerprint() -> str:
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    versions = " ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numba", "llvmlite"))
    return f"{versions} {_processor()[0]} {hashlib.sha256(sources + _processor()[1].encode()).hexdigest()[:16]}"


@functools.cache
def _compiler() -> Any:
    name, features = _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(name, features, opt=2, reloc="pic", codemodel="jitdefault", jit=True)


@functools.cache
def _engine() -> Any:
    _processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.create_target_machine(jit=True))


def load(key: str, write: Callable[[], tuple[str, str]], has_helpers: bool = False) -> int:
    """The address of a function. If it is not on disk, `write` gives a module's text and the function's name in it."""
    if key not in _loaded:
        symbol = f"geru_{hashlib.sha256(key.encode()).hexdigest()[:32]}"
        full_key = f"{fingerprint()} {llvm.get_process_triple()} {key}"
        code = cached(full_key, lambda: _compile(*write(), symbol, has_helpers))
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        _loaded[key] = _engine().get_function_address(symbol)
    return _loaded[key]


def _compile(text: str, name: str, symbol: str, has_helpers: bool) -> bytes:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = _compiler().triple, str(_compiler().target_data)
    module.get_function(name).name = symbol
    if has_helpers:
        _keep_only(symbol, module)
    return _compiler().emit_object(module)


def _keep_only(symbol: str, module: Any) -> None:
    """Once Numba's functions are private, LLVM sees that none can fail, and drops the code that would report it."""
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    # These are all of LLVM's usual passes, since with NUMBA_OPT=0 Numba has run none.
    builder = llvm.create_pass_builder(_compiler(), llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    # Loading code that needs a missing symbol would end the process.
    if needed := [f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm.")]:
        raise RuntimeError(f"the compiled driver needs {', '.join(needed)}")
