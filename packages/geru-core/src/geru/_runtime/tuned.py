"""Tuning results on disk: one JSON file for each backend, card and bucket of problems.

One file per result lets many processes tune at once with no lock. docs/tuning.md defines the format;
users keep these files across releases, so a change to it or to `bucket` needs a migration.
"""

import functools
import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from geru._base import disk
from geru._base.log import log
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


def sizes_in_bucket(problem: Problem, shape: Sequence[int]) -> tuple[tuple[int, ...], bool | None]:
    """The part of the bucket that would change with the shape: sizes within 2×, and whether rows are whole vectors."""
    out = problem.out
    if parse(problem.recipe).operation.batch_invariant:  # then its config may depend on neither batch nor alignment
        batch, is_aligned = 1, None
    else:
        steps = [n if abs(s) == 1 else s for n, s in zip(shape, out.strides, strict=True)]
        batch, itemsize = math.prod(shape[:-2]), out.itemsize
        is_aligned = out.misalignment == 0 and all(step * itemsize % 16 == 0 for step in steps)
    return tuple([1 << max(size - 1, 0).bit_length() for size in (batch, *shape[-2:])]), is_aligned


def bucket(problem: Problem) -> str:
    """What problems that share a result have in common: types, kind of layout, and sizes within 2×."""
    out, (sizes, is_aligned) = problem.out, sizes_in_bucket(problem, problem.shape)
    unit_strides = abs(out.strides[-2]) == 1, abs(out.strides[-1]) == 1
    words = [
        "geru" if problem.recipe == "gerc" else problem.recipe,
        ",".join(operand.dtype for operand in (problem.a, problem.x, problem.y, out)),
        "x".join(map(str, sizes)),
        {(False, True): "rows", (True, False): "columns"}.get(unit_strides, "strided"),
    ]
    if is_aligned is not None:
        words += ["aligned" if is_aligned else "ragged", *sorted(problem.features & {"out", "array-scalars"})]
    if parse(problem.recipe).has_factors:
        words.append(f"k{1 << max(problem.x.shape[-1] - 1, 0).bit_length()}")
    return " ".join(words)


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
    known = records(folder())
    versions = known.get((_card(problem), bucket(problem), installed.name)) if known else None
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
