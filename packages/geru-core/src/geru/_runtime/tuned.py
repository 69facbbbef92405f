"""Tuning results on disk: one JSON file for each backend, card and bucket of problems.

One file per result lets many processes tune at once with no lock. docs/tuning.md defines the format;
users keep these files across releases, so a change to it or to `bucket` needs a migration.
"""

import functools
import json
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from geru._base import disk
from geru._base.log import log
from geru._base.symbolic import maximum
from geru._ops.problem import Problem
from geru._ops.recipe import parse
from geru._protocol.backend import Config
from geru._runtime.registry import Installed, adapter_named

FORMAT = 1
_MAX_FILE_BYTES = 1 << 20
#: A later candidate must win by more than the noise, so that ties go to priority and to the default config.
MARGIN = 0.99


@dataclass(frozen=True, slots=True)
class Record:
    card: str
    bucket: str
    backend: str
    fingerprint: str
    config: Config
    #: Per element, so that backends tuned on different sizes of one bucket can be compared.
    seconds_per_element: float


def folder() -> Path:
    return disk.folder(f"tuning-v{FORMAT}")


def _kind_of_call(problem: Problem) -> str:
    """The start of its bucket, which does not depend on sizes."""
    types = ",".join(operand.dtype for operand in (problem.a, problem.x, problem.y, problem.out))
    return f"{'geru' if problem.recipe == 'gerc' else problem.recipe} {types} "


def bucket(problem: Problem) -> str:
    """What problems that share a result have in common: types, kind of layout, and sizes within 2×."""
    out, shape, parsed = problem.out, problem.shape, parse(problem.recipe)
    # The config of a batch-invariant call may depend on neither its batch nor its alignment.
    batch = 1 if parsed.operation.batch_invariant else math.prod(shape[:-2])
    unit_strides = abs(out.strides[-2]) == 1, abs(out.strides[-1]) == 1
    words = [
        "x".join(str(_rounded_up(size)) for size in (batch, *shape[-2:])),
        {(False, True): "rows", (True, False): "columns"}.get(unit_strides, "strided"),
    ]
    if not parsed.operation.batch_invariant:
        steps = [n if abs(s) == 1 else s for n, s in zip(shape, out.strides, strict=True)]
        is_aligned = functools.reduce(operator.or_, [step * out.itemsize for step in steps], out.misalignment) & 15 == 0
        words += ["aligned" if is_aligned else "ragged", *sorted(problem.features & {"out", "array-scalars"})]
    if parsed.has_factors:
        words.append(f"k{_rounded_up(problem.x.shape[-1])}")
    return _kind_of_call(problem) + " ".join(words)


def _rounded_up(size: int) -> int:
    return 1 << maximum(size - 1, 0).bit_length()


def _card(problem: Problem) -> str:
    return adapter_named(problem.library).device_name(problem.device)


def _fingerprint(installed: Installed) -> str:
    try:
        return f"{installed.version} {installed.backend.fingerprint()}".strip()
    except Exception:  # its toolchain is broken, which compiling will report
        return ""


def _parse(path: Path) -> Record | None:
    try:
        fields = json.loads(disk.read(path, _MAX_FILE_BYTES))
        record = Record(**{name: fields[name] for name in Record.__dataclass_fields__})
        texts = (record.card, record.bucket, record.backend, record.fingerprint)
        well_typed = all(isinstance(text, str) for text in texts) and isinstance(record.config, dict)
        if fields["format"] == FORMAT and well_typed and 0 < record.seconds_per_element < sys.float_info.max:
            return record
    except (ValueError, TypeError, KeyError, RecursionError):
        pass
    log.info("ignoring %s: not a tuning result of format %d", path, FORMAT)
    return None


@functools.cache
def records(path: Path) -> dict[tuple[str, str, str], dict[str, Record]]:
    """The folder's results by card, bucket and backend, then by fingerprint. A process reads it once."""
    found: dict[tuple[str, str, str], dict[str, Record]] = {}
    try:
        files = sorted(path.glob("*.json"))
    except OSError:
        files = []
    for record in filter(None, map(_parse, files)):
        found.setdefault((record.card, record.bucket, record.backend), {})[record.fingerprint] = record
    return found


def lookup(installed: Installed, problem: Problem) -> Record | None:
    """It looks at the sizes only if it must, since an entry then serves just one bucket."""
    known, start = records(folder()), _kind_of_call(problem)
    if not any(name == installed.name and own.startswith(start) for _, own, name in known):
        return None
    versions = known.get((_card(problem), bucket(problem), installed.name))
    record = versions.get(_fingerprint(installed)) if versions else None
    if record:
        log.debug("tuning cache hit: %s for %s", installed.name, record.bucket)
    return record


def winner_first(candidates: Sequence[Installed], problem: Problem) -> Sequence[Installed]:
    """The tuned backends trade places, fastest first. One that was tuned alone has beaten none, and stays put."""
    if not records(folder()):
        return candidates
    tuned = [(installed, record) for installed in candidates if (record := lookup(installed, problem))]
    times = {installed.name: record.seconds_per_element / MARGIN**k for k, (installed, record) in enumerate(tuned)}
    ranked = iter(sorted((installed for installed, _ in tuned), key=lambda installed: times[installed.name]))
    return [next(ranked) if installed.name in times else installed for installed in candidates]


def save(installed: Installed, problem: Problem, config: Config, seconds: float) -> bool:
    """Use the result from now on. Returns whether it also reached the disk."""
    key = (_card(problem), bucket(problem), installed.name)
    record = Record(*key, _fingerprint(installed), dict(config), seconds / math.prod(problem.shape))
    records(folder()).setdefault(key, {})[record.fingerprint] = record
    text = json.dumps({"format": FORMAT, **asdict(record)}, indent=2) + "\n"
    return disk.write(folder() / f"{disk.digest(repr((*key, record.fingerprint)))}.json", text.encode())
