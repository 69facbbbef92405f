"""Keeping compiled kernels on disk.

Triton has a disk cache too, but to look in it each process first hashes the compiler, for 0.3 s.
"""

import hashlib
import io
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import triton
from triton import knobs

from geru.plugin import cached
from geru.toolkit import KernelSpec
from geru_triton._compile import compile_kernel, source_of

#: Triton's settings are environment variables that begin so. Its `knobs` write to them too.
_PREFIXES = ("TRITON_", "PTXAS_", "DISABLE_", "MLIR_", "LLVM_", "NVPTX_", "AMDGCN_", "USE_IR_LOC", "ALLOW_LHS_")
#: These say only where files go.
_HARMLESS = ("TRITON_CACHE_DIR", "TRITON_HOME", "TRITON_DUMP_DIR")


def key_of(spec: KernelSpec, architecture: str, fingerprint: str) -> str:
    """All that the binary depends on. A setting may name a tool, such as ptxas, which can be replaced in place."""
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_PREFIXES) and item[0] not in _HARMLESS)
    tools = [(os.path.getmtime(value), os.path.getsize(value)) for _, value in settings if os.path.isfile(value)]
    return f"triton {fingerprint} {settings} {tools} {architecture} {spec!r}"


@contextmanager
def writable_triton_cache() -> Iterator[None]:
    """Triton cannot compile, nor build a launcher, without one. If its own is not, it gets a temporary folder."""
    try:
        Path(knobs.cache.dir).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=knobs.cache.dir).close()
    except OSError:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, knobs.cache.scope():
            knobs.cache.dir = folder
            yield
    else:
        yield


def stored_kernel(spec: KernelSpec, architecture: str, fingerprint: str) -> Any:
    """The kernel of `compile_kernel`, from disk if it is there."""

    def archived() -> bytes:
        with writable_triton_cache(), zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
            for name, path in compile_kernel(spec, architecture).metadata_group.items():
                if name.endswith((".json", ".ptx", ".cubin", ".amdgcn", ".hsaco")):
                    archive.write(path, name)
        return data.getvalue()

    key = key_of(spec, architecture, fingerprint)
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(io.BytesIO(cached(key, archived))) as archive:
        files = {name: archive.extract(name, folder) for name in archive.namelist()}
        digest = hashlib.sha256(key.encode()).hexdigest()
        return triton.compiler.CompiledKernel(source_of(spec, architecture), files, digest)
