"""Every task of the project. `nox --list` names them, and `./dev NAME` runs one where nox is not installed."""

import itertools
import shutil
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from tools import install, versions
from tools.environment import PACKAGES, cuda_version, provide, python

nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests"]

KERNEL_BACKENDS = ("cute", "triton", "cupy")
TRANSFORMERS = "transformers==5.17.0"
WORKERS = ("--numprocesses=logical", "--maxprocesses=8", "--dist=worksteal")
#: Each test has a core to itself, and probing the CPU's vector instructions takes seconds.
QUICK_INDUCTOR = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "0"}
#: A library's idle threads must not spin on the core of another test.
IDLE_THREADS_SLEEP = {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
#: Mesa's software driver spends its time compiling. These spare it optimising, wide vectors and threads.
QUICK_MESA = {"GALLIVM_PERF": "nopt", "LP_NATIVE_VECTOR_WIDTH": "128", "LP_NUM_THREADS": "0"}


def needs_gpu(session: nox.Session) -> None:
    if cuda_version() is None:
        session.skip("it needs an NVIDIA GPU, and `nvidia-smi` finds none")


@nox.session
def demo(session: nox.Session) -> None:
    """Run the update, on the GPU if there is one, and print the backend, the error and the speed."""
    provide(session, "geru-cute" if cuda_version() else "geru-numba")
    python(session, "-m", "geru", "run", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Run ruff on all code and mypy on the source, and check which of core's subpackages import which."""
    provide(session, *PACKAGES, "ruff", "mypy", "import-linter>=2.18", "types-tqdm", "nox", "matplotlib")
    python(session, "-m", "ruff", "check")
    python(session, "-m", "ruff", "format", "--check")
    python(session, "-m", "mypy")
    python(session, "-c", "from importlinter.cli import lint_imports_command as main; main()", "--no-cache")


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests that need no GPU: each package's tests, the kernels' compilation, and numpy's conformance."""
    provide(session, *PACKAGES, "scipy", TRANSFORMERS)
    session.env.update(QUICK_INDUCTOR | IDLE_THREADS_SLEEP | QUICK_MESA)
    python(session, "-m", "pytest", *WORKERS, *session.posargs)


@nox.session
def interpreter(session: nox.Session) -> None:
    """Judge Triton's kernels on the CPU, in Triton's interpreter."""
    provide(session, *PACKAGES)
    python(session, "-m", "pytest", "tests/test_interpreter.py", *WORKERS, *session.posargs)


@nox.session(name="in-torch")
def in_torch(session: nox.Session) -> None:
    """Run geru compiled, exported, traced, transformed and sharded: on each kernel backend, or else on the CPU."""
    provide(session, *PACKAGES)
    session.env.update(QUICK_INDUCTOR, OMP_NUM_THREADS="1")
    python(session, "-m", "pytest", "tests/in_torch", "--numprocesses=logical", "--dist=worksteal", *session.posargs)


@nox.session
def newest(session: nox.Session) -> None:
    """Run a sample of the tests on the newest versions that the bounds admit. It downloads several gigabytes."""
    provide(session, "uv")
    session.env.update(QUICK_INDUCTOR | IDLE_THREADS_SLEEP | QUICK_MESA)
    versions.try_versions(session, "newest", WORKERS)


@nox.session
def oldest(session: nox.Session) -> None:
    """As `newest`, on the oldest versions."""
    provide(session, "uv")
    session.env.update(QUICK_INDUCTOR | IDLE_THREADS_SLEEP | QUICK_MESA)
    versions.try_versions(session, "oldest", WORKERS)


def add_conformance(backend: str) -> None:
    def conformance(session: nox.Session) -> None:
        packages = ["geru-core" if backend == "numpy" else f"geru-{backend}"]
        if backend in KERNEL_BACKENDS:
            needs_gpu(session)
            packages += ["geru-torch", "geru-cupy"]  # both kinds of arrays
        packages += ["geru-torch"] * (backend == "numba")
        provide(session, "geru-conformance", *packages)
        session.env.update({"wgpu": QUICK_MESA, "torch": QUICK_INDUCTOR | IDLE_THREADS_SLEEP}.get(backend, {}))
        python(session, "-m", "geru_conformance", backend, *session.posargs)

    conformance.__doc__ = f"Judge the {backend} backend. Options go to `python -m geru_conformance`."
    nox.session(name=f"conformance-{backend}")(conformance)


for name in (*KERNEL_BACKENDS, "wgpu", "numba", "torch", "numpy"):
    add_conformance(name)


@nox.session
def fuzz(session: nox.Session) -> None:
    """Check random calls and sequences on each backend. After `--` come names, then options such as `--fuzz N`."""
    provide(session, *PACKAGES)
    named = list(itertools.takewhile(lambda word: not word.startswith("-"), session.posargs))
    for backend in named or ["numpy", "torch", "numba", *(KERNEL_BACKENDS if cuda_version() else ())]:
        python(session, "-m", "geru_conformance", backend, "--fuzz=500", *session.posargs[len(named) :])


@nox.session
def sanitize(session: nox.Session) -> None:
    """Run the edge and view cases of the kernel backends under compute-sanitizer."""
    needs_gpu(session)
    if not shutil.which("compute-sanitizer"):
        session.error("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    provide(session, *PACKAGES)
    python(session, "-m", "tools.sanitize", *(session.posargs or KERNEL_BACKENDS))


@nox.session
def compare(session: nox.Session) -> None:
    """Time geru against cuBLAS, torch and the memory roof, and write tables, JSON and plots."""
    needs_gpu(session)
    provide(session, *PACKAGES, "matplotlib", "fla-core==0.6.0", TRANSFORMERS)
    python(session, "-m", "asv_bench.compare", *session.posargs)


@nox.session(name="host-time")
def host_time(session: nox.Session) -> None:
    """Time what calls cost the host: repeated, at new sizes, in whole jobs, and as a process's first."""
    needs_gpu(session)
    provide(session, *PACKAGES, "fla-core==0.6.0")
    python(session, "-m", "asv_bench.host_time", *session.posargs)


@nox.session
def atlas(session: nox.Session) -> None:
    """Check and time a few hundred random large calls, list the slowest, and write JSON and a plot."""
    needs_gpu(session)
    provide(session, *PACKAGES, "matplotlib")
    python(session, "-m", "asv_bench.atlas", *session.posargs)


@nox.session
def survey(session: nox.Session) -> None:
    """Time every feature through every interface against the obvious NumPy or torch code, and list the worst first."""
    provide(session, *PACKAGES)
    python(session, "-m", "asv_bench.survey", *session.posargs)


@nox.session(name="compare-cpu")
def compare_cpu(session: nox.Session) -> None:
    """Time the numba and numpy backends against BLAS, torch and plain NumPy, and write tables, JSON and a plot."""
    provide(session, "geru-numba", "geru-torch", "scipy", "tqdm", "matplotlib")
    python(session, "-m", "asv_bench.compare_cpu", *session.posargs)


@nox.session(name="compare-wgpu")
def compare_wgpu(session: nox.Session) -> None:
    """Time the wgpu backend, beside cute and the CUDA roof if there is an NVIDIA card, and write a table and JSON."""
    provide(session, "geru-wgpu", *["geru-cute"] * bool(cuda_version()))
    python(session, "-m", "asv_bench.compare_wgpu", *session.posargs)


@nox.session(name="gpu-tests")
def gpu_tests(session: nox.Session) -> None:
    """Run the examples and the tests that need a card, with fla as a peer, and vLLM if it can be imported."""
    needs_gpu(session)
    provide(session, *PACKAGES, "scipy", "fla-core==0.6.0", TRANSFORMERS)
    session.env.update(QUICK_INDUCTOR | IDLE_THREADS_SLEEP)
    names = ("slim_hosts", "gpu", "docs", "examples", "decode", "deferred_decode", "engine_arguments", "transformers")
    files = [f"tests/test_{name}.py" for name in names]
    python(session, "-m", "pytest", *files, "--numprocesses=logical", "--dist=worksteal", *session.posargs)


@nox.session
def ladders(session: nox.Session) -> None:
    """Check and time the kernels of the tutorials."""
    needs_gpu(session)
    provide(session, *PACKAGES)
    python(session, "-m", "tools.ladders", *session.posargs)


@nox.session
def asv(session: nox.Session) -> None:
    """Run asv where every backend's toolchain is present, as in `nox -s asv -- continuous main HEAD`."""
    provide(session, *PACKAGES, "asv==0.6.6", "asv-runner>=0.3.2")
    python(session, "-m", "asv", *session.posargs)


@nox.session
def build(session: nox.Session) -> None:
    """Make the sdist and the wheel of every package, in dist/."""
    provide(session, "build")
    install.build(session)


@nox.session(name="install", requires=["build"])
def try_installs(session: nox.Session) -> None:
    """Install core in a clean environment, from dist/ and from a git URL, and run it; with ALL_CASES, each package."""
    install.try_installs(session)


@nox.session
def release(session: nox.Session) -> None:
    """Run every check that needs no GPU, with no sampling, and then on the oldest and the newest versions."""
    session.run(".ci/run", env={"ALL_CASES": "1"})
    session.notify("oldest")
    session.notify("newest")


@nox.session
def docs(session: nox.Session) -> None:
    """Check the generated parts of the pages, and build the site in build/site. `-- --update` rewrites them."""
    provide(
        session, "geru-cute", "geru-wgpu", "geru-conformance", "cogapp", "matplotlib", "mkdocs<2", "mkdocs-material"
    )
    update = "--update" in session.posargs
    if update:
        python(session, "-m", "tools.drawings")
    pages = ["README.md", *map(str, sorted(Path("docs").rglob("*.md")))]
    python(
        session, "-m", "cogapp", "-r" if update else "--check", "-P", "-I.", "-p", "from tools.pages import *", *pages
    )
    python(session, "-m", "mkdocs", "build", "--strict", "--quiet", NO_MKDOCS_2_WARNING="1")
