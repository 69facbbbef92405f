"""Which backend, and which of its configs, runs a problem."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from geru._base.errors import Error, Unsupported
from geru._base.locks import preparing
from geru._base.log import log
from geru._ops.problem import Problem
from geru._protocol.backend import FEATURES, Compiled, Config
from geru._runtime import registry as _registry
from geru._runtime import tuned as _tuned
from geru._runtime.registry import Installed

#: The name that `use` set; None for automatic choice; False outside every `use`.
_used: ContextVar[str | bool | None] = ContextVar("geru.use", default=False)

# os.environ.get raises and catches a KeyError for an unset name, which costs a tenth of a warm call.
# Its backing dict answers "is it set?" at once.
_environment = getattr(os.environ, "_data", os.environ)
_VARIABLE = "GERU_BACKEND" if _environment is os.environ else os.environ.encodekey("GERU_BACKEND")


@contextmanager
def use(backend: str | None) -> Iterator[None]:
    """Send the calls of this thread or task to `backend`; None restores automatic choice."""
    if backend is not None:
        _registry.named(backend)
    token = _used.set(backend)
    try:
        yield
    finally:
        _used.reset(token)


def ambient_backend() -> str | None:
    """The backend for a call that names none."""
    used = _used.get()
    if used is False:
        return (os.environ["GERU_BACKEND"] or None) if _VARIABLE in _environment else None
    return used  # type: ignore[return-value]


@dataclass(frozen=True, slots=True)
class Choice:
    installed: Installed
    config: Config
    compiled: Compiled


@contextmanager
def _blaming(installed: Installed) -> Iterator[None]:
    """Enter a backend's code, and put its name on whatever it raises."""
    try:
        with preparing:
            yield
    except Unsupported as refusal:
        raise Unsupported(f"backend {installed.name!r} cannot run this call: {refusal}") from None
    except Exception as error:
        needs = f". It needs {installed.backend.needs}" if installed.backend.needs else ""
        raise Error(f"backend {installed.name!r} failed to compile: {error!r}{needs}") from error


def configs_of(installed: Installed, problem: Problem) -> Sequence[Config]:
    """The backend's configs for the problem. It is never asked about a call beyond what it declares."""
    backend = installed.backend
    with _blaming(installed):
        if backend.libraries is not None and problem.library not in backend.libraries:
            raise Unsupported(f"it takes {' or '.join(sorted(backend.libraries))} arrays, not {problem.library}")
        if backend.devices is not None and problem.device.kind not in backend.devices:
            kinds = " or ".join(sorted(backend.devices))
            raise Unsupported(f"it takes arrays on {kinds} devices, and these are on {problem.device}")
        if missing := sorted(problem.features - backend.features):
            raise Unsupported(f"it does not support {', '.join(FEATURES[feature] for feature in missing)}")
        configs = backend.configs(problem)
        if not configs:
            raise Unsupported("it offers no config")
        return configs


def build(installed: Installed, problem: Problem, config: Config | None = None) -> Choice:
    """Compile `config`, else the tuned one, else the backend's best guess."""
    configs = configs_of(installed, problem)
    if config is None:
        tuned = _tuned.lookup(installed, problem)
        config = tuned.config if tuned and tuned.config in configs else configs[0]
    elif config not in configs:
        raise ValueError(f"config {config!r} is not one of those of {installed.name!r} here: {configs}")
    log.debug("chose %s %s for %s", installed.name, config, problem)
    with _blaming(installed), _registry.adapter_named(problem.library).on_device(problem.device):
        return Choice(installed, config, installed.backend.compile(problem, config))


def build_if_offered(installed: Installed, problem: Problem, config: Config) -> Choice:
    """A plan's config, which the backend may not offer at another alignment or in another release."""
    return build(installed, problem, config if config in configs_of(installed, problem) else None)


def choose(problem: Problem, name: str | None, config: Config | None = None) -> Choice:
    """A named backend never falls back. Otherwise the tuned winner goes first, then priority."""
    with preparing:
        if name is not None:
            return build(_registry.named(name, problem.device.kind), problem, config)
        return _first_that_can(problem, config)


def _first_that_can(problem: Problem, config: Config | None) -> Choice:
    reasons = []
    for installed in _tuned.winner_first(_registry.working(), problem):
        try:
            return build(installed, problem, config)
        except Unsupported as refusal:
            reasons.append(str(refusal))
        except Error as failure:
            reasons.append(str(failure))
            _registry.report_once(f"geru passes over a backend: {failure}")
    reasons += [f"backend {n!r}: {info.reason}" for n, info in _registry.backends().items() if info.reason]
    raise Unsupported("\n  ".join([f"no installed backend can run {problem}", *reasons]))
