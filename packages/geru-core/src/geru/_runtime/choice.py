"""Which backend, and which of its configs, runs a problem."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace

from geru._base.errors import Error, Unsupported
from geru._base.locks import preparing
from geru._base.log import log
from geru._base.symbolic import example
from geru._ops.problem import Problem, with_each_size
from geru._ops.recipe import parse
from geru._protocol.backend import FEATURES, Compiled, Config
from geru._runtime import registry, tuned
from geru._runtime.registry import Installed

#: The name that `use` set; None for automatic choice; False outside every `use`.
used: ContextVar[str | bool | None] = ContextVar("geru.use", default=False)

# os.environ.get raises and catches a KeyError for an unset name, which costs a tenth of a warm call.
# Its backing dict answers "is it set?" at once.
environment = getattr(os.environ, "_data", os.environ)
VARIABLE = "GERU_BACKEND" if environment is os.environ else os.environ.encodekey("GERU_BACKEND")


@contextmanager
def use(backend: str | None) -> Iterator[None]:
    """Send the calls of this thread or task to `backend`; None restores automatic choice."""
    if backend is not None:
        registry.named(backend)
    token = used.set(backend)
    try:
        yield
    finally:
        used.reset(token)


def ambient_backend() -> str | None:
    """The backend for a call that names none."""
    name = used.get()
    if name is False:
        return (os.environ["GERU_BACKEND"] or None) if VARIABLE in environment else None
    return name  # type: ignore[return-value]


BEST_GUESS = "its best guess"


@dataclass(frozen=True, slots=True)
class Choice:
    installed: Installed
    config: Config
    compiled: Compiled
    #: Where the config came from: `BEST_GUESS`, "tuned" or "asked for".
    origin: str
    #: Why this backend.
    reason: str = "it was named"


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


def _undeclared(installed: Installed, problem: Problem) -> str | None:
    """How the call goes beyond what the backend declares, if it does. That does not depend on sizes."""
    backend, parsed = installed.backend, parse(problem.recipe)
    if backend.libraries is not None and problem.library not in backend.libraries:
        return f"it takes {' or '.join(sorted(backend.libraries))} arrays, not {problem.library}"
    if backend.devices is not None and problem.device.kind not in backend.devices:
        return f"it takes arrays on {' or '.join(sorted(backend.devices))} devices, and these are on {problem.device}"
    missing, own = problem.features - backend.features, parsed.features
    if parsed.operation.is_only_arithmetic and "programs" in backend.features:
        missing = missing.difference(parsed.operation.features(()))  # its parts may need more than arithmetic
    return f"it does not support {', '.join((FEATURES | own)[name] for name in sorted(missing))}" if missing else None


def is_offered(problem: Problem) -> bool:
    """Whether any working backend declares all that the problem needs."""
    return any(not _undeclared(installed, problem) for installed in registry.working())


def _as_seen_by(installed: Installed, problem: Problem) -> Problem:
    return problem if installed.backend.symbolic_sizes else with_each_size(problem, int)


def configs_of(installed: Installed, problem: Problem) -> Sequence[Config]:
    """The backend's configs for the problem. It is never asked about a call beyond what it declares."""
    with _blaming(installed):
        if refusal := _undeclared(installed, problem):
            raise Unsupported(refusal)
        if configs := installed.backend.configs(_as_seen_by(installed, problem)):
            return configs
        raise Unsupported("it offers no config")


def build(installed: Installed, problem: Problem, config: Config | None = None) -> Choice:
    """Compile `config`, else the tuned one, else the backend's best guess."""
    configs, origin = configs_of(installed, problem), "asked for"
    if config is None:
        record = tuned.lookup(installed, problem)
        config, origin = (record.config, "tuned") if record and record.config in configs else (configs[0], BEST_GUESS)
    elif config not in configs:
        raise ValueError(f"config {config!r} is not one of those of {installed.name!r} here: {configs}")
    log.debug("chose %s %s for %s", installed.name, config, with_each_size(problem, example))
    with _blaming(installed), registry.adapter_named(problem.library).on_device(problem.device):
        return Choice(installed, config, installed.backend.compile(_as_seen_by(installed, problem), config), origin)


def build_if_offered(installed: Installed, problem: Problem, config: Config) -> Choice:
    """Compile a plan's config, or the default if the backend no longer offers it, as at another alignment."""
    return build(installed, problem, config if config in configs_of(installed, problem) else None)


def choose(problem: Problem, name: str | None, config: Config | None = None) -> Choice:
    """A named backend never falls back. Otherwise the tuned winner goes first, then one that asks to, then priority."""
    with preparing:
        if name is not None:
            return build(registry.named(name, problem.device.kind), problem, config)
        return _first_that_can(problem, config)


def _goes_first(installed: Installed, problem: Problem) -> bool:
    """No call that needs batch invariance leaves a backend that promises it. A backend's failure counts as a no."""
    if "deferred" in problem.features or parse(problem.recipe).operation.batch_invariant:
        return False
    with suppress(Error), _blaming(installed):
        return installed.backend.goes_first(problem)
    return False


def _first_that_can(problem: Problem, config: Config | None) -> Choice:
    declared = [installed for installed in registry.working() if not _undeclared(installed, problem)]
    ahead = [installed for installed in declared[1:] if _goes_first(installed, problem)]
    ranked = [*ahead, *(installed for installed in declared if installed not in ahead)]
    failures = []
    for installed in tuned.winner_first(ranked, problem):
        try:
            choice = build(installed, problem, config)
        except Error as failure:
            failures.append(str(failure))
            if not isinstance(failure, Unsupported):
                registry.report_once(f"geru passes over a backend: {failure}")
            continue
        reason = "it is faster on such calls" if ahead else "it has the highest priority of those that take the call"
        reason = reason if installed is ranked[0] else "it won a tuning"
        return replace(choice, reason="; ".join(failures) or reason)
    for installed in registry.working():
        if refusal := _undeclared(installed, problem):
            failures.append(f"backend {installed.name!r} cannot run this call: {refusal}")
    failures += [f"backend {name!r}: {info.reason}" for name, info in registry.backends().items() if info.reason]
    raise Unsupported("\n  ".join([f"no installed backend can run {problem}", *failures]))
