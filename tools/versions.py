"""geru on the oldest and the newest versions that its bounds admit: `nox -s oldest` and `nox -s newest`."""

import shutil
from typing import Literal

import nox

from tools.environment import PACKAGES, PYTHON, ROOT, cuda_version

_EXTRAS = {"geru-cupy": "[cu13]", "geru-torch": "[transformers]", "geru-triton": "[triton]"}
#: transformers wraps its hooks if `kernels` is installed. Only the tests use SciPy.
_OTHERS = ("transformers[kernels]>=5.17", "scipy>=1.13")
_REPORTED = (
    "torch",
    "transformers",
    "kernels",
    "triton",
    "nvidia-cutlass-dsl",
    "cupy-cuda13x",
    "numba",
    "wgpu",
    "numpy",
)
#: A warning's module is the one that called what is deprecated, so these are the calls of geru and of its tutorials.
_STRICT = "--override-ini=filterwarnings=" + "\n".join(
    f"error::{category}:(geru|ladder).*"
    for category in ("DeprecationWarning", "PendingDeprecationWarning", "FutureWarning")
)
_TESTS = (
    *("packages/geru-cute", "packages/geru-triton", "packages/geru-cupy", "packages/geru-torch", "packages/geru-numba"),
    *("tests/test_ladders.py", "tests/test_decode.py", "tests/test_transformers.py"),
)
#: The tests of `tests/in_torch` that rest most on torch's private parts.
_IN_TORCH = "placement or launch_is or lowering or (copies_no and no_grad) or several_views or training or an_input"


def try_versions(session: nox.Session, end: Literal["oldest", "newest"], workers: tuple[str, ...]) -> None:
    """Run a sample of the tests in a new environment. uv makes it, since pip cannot pick the oldest versions."""
    folder = ROOT / ".nox" / end
    python = str(folder / "bin" / "python")
    shutil.rmtree(folder, ignore_errors=True)
    session.run(PYTHON, "-m", "uv", "venv", "--quiet", f"--python={PYTHON}", str(folder))
    session.run(
        *(PYTHON, "-m", "uv", "pip", "install", "--quiet", "--refresh", f"--python={python}"),
        f"--resolution={'highest' if end == 'newest' else 'lowest-direct'}",
        *(f"--editable={path}{_EXTRAS.get(name, '')}" for name, path in PACKAGES.items()),
        *_OTHERS,
    )

    def run(*arguments: str) -> None:
        session.run(python, *arguments, env={"PYTHONDONTWRITEBYTECODE": ""})

    run("-m", "geru", "run")
    run("-m", "pytest", _STRICT, *workers, *_TESTS)
    run("-m", "pytest", _STRICT, *workers, "tests/in_torch", "-k", _IN_TORCH)
    for backend in ("numpy", "torch", "numba", "wgpu", *(("cute", "triton", "cupy") if cuda_version() else ())):
        run("-m", "geru_conformance", backend, "--quick", "--jobs=2", "-p", "tests.sample", _STRICT)
    run(
        "-c",
        f"from importlib.metadata import version; print(*(f'{{n}} {{version(n)}}' for n in {_REPORTED}), sep=', ')",
    )
