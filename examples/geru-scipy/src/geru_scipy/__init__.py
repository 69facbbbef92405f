"""A geru backend on SciPy's BLAS. It uses geru's public names only."""

import importlib.metadata
import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np

import geru
from geru.plugin import Backend, Compiled, Config, Operand, Problem

# SciPy's plain "ger" for complex types is the conjugating one, so the routines are named in full.
ROUTINES = {"float32": "sger", "float64": "dger", "complex64": "cgeru", "complex128": "zgeru"}


def is_packed(matrix: Operand, fast_axis: int) -> bool:
    """Whether it is one run of memory in which that axis varies fastest."""
    wanted = {fast_axis: 1, 1 - fast_axis: matrix.shape[fast_axis]}
    # Core gives a stride of 0 to an axis of length 1, and to every axis of an empty array.
    return 0 in matrix.shape or all(matrix.shape[k] == 1 or matrix.strides[k] == wanted[k] for k in wanted)


class ScipyBackend(Backend):
    api_version = 1
    priority = 5  # below the built-in backend, so it runs when it is named or wins a tuning
    libraries = frozenset({"numpy"})
    features = frozenset({"mixed-types"})  # core refuses batches, out=, epilogues and the rest for us

    def unavailable(self) -> str | None:
        return None if importlib.util.find_spec("scipy") else "SciPy is not installed: pip install scipy"

    def fingerprint(self) -> str:
        return f"scipy {importlib.metadata.version('scipy')}"

    # part: refuse
    def configs(self, problem: Problem) -> Sequence[Config]:
        a = problem.a
        if a.dtype not in ROUTINES:
            raise geru.Unsupported(f"BLAS has no {a.dtype}")
        # Given anything else, SciPy would quietly update a copy.
        if not (is_packed(a, 0) or is_packed(a, 1)) or a.misalignment % a.itemsize:
            raise geru.Unsupported("SciPy updates a matrix in place only if it is contiguous and aligned")
        return [{}]

    # part: compile
    def compile(self, problem: Problem, config: Config) -> Compiled:
        from scipy.linalg import blas  # not at the top: core imports every installed backend

        name, dtype = ROUTINES[problem.a.dtype], np.dtype(problem.a.dtype)
        ger, row_major = getattr(blas, name), not is_packed(problem.a, 0)

        def launch(stream: int, a: Any, x: Any, y: Any, alpha: Any, beta: Any, out: Any) -> None:
            if a.size == 0:  # SciPy crashes on empty vectors
                return
            with np.errstate(all="ignore"):
                a, alpha, beta = np.asarray(a), dtype.type(alpha), dtype.type(beta)
                x, y = x.astype(dtype), (y.conj() if problem.conjugate else y).astype(dtype)
                if row_major:  # BLAS is column-major, and the transpose of the update is an update too
                    a, x, y = a.T, y, x
                if beta == 0:
                    a[...] = 0  # drops NaN, as a product would not
                elif beta != 1:
                    a *= beta
                if alpha == 0:
                    return
                ger(alpha, x, y, a=a, overwrite_a=True)
                if not np.isfinite(x).all():  # BLAS may skip a column whose y is 0, and lose a NaN
                    a[:, y == 0] += (0 * x)[:, None]

        return Compiled(launch, source=lambda: f"scipy.linalg.blas.{name}")
