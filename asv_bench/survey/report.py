"""The rows of a survey beside their targets, the worst first."""

from collections.abc import Sequence

from asv_bench.survey.contest import Row

SYMMETRIC = ("syr", "her", "syr2", "her2")


def target(row: Row) -> float | None:
    """The least speed that the project aims for, over that of the plain code. A named kernel backend has none."""
    is_large = row["scale"] == "large"
    if row["backend"] in ("numpy", "torch"):
        return 0.9 if is_large and row["feature"] not in SYMMETRIC else 0.5
    if row["backend"] != "auto":
        return None
    is_training = row["interface"] == "autograd" and row["feature"].startswith("update")
    return 0.8 if not is_large else 1.0 if is_training else 0.95


def ranked(rows: Sequence[Row]) -> list[Row]:
    """The timed rows with their speeds and targets. Those that have no target come last."""
    timed = [r | {"speed": r["plain seconds"] / r["seconds"], "target": target(r)} for r in rows if "seconds" in r]
    return sorted(timed, key=lambda row: (row["target"] is None, row["speed"] / (row["target"] or 1)))


def name_of(row: Row) -> str:
    shape = "×".join(map(str, row["shapes"][0]))
    return f"{row['backend']:<6} {row['arrays']:<11}{row['interface']:<9}{row['scale']} {row['feature']}, {shape}"


def text(rows: Sequence[Row], worst: int) -> str:
    """`rows` are ranked."""
    lines = ["Speed Target    geru µs   plain µs  Call"]
    for row in rows[:worst]:
        times = f"{row['seconds'] * 1e6:>11.1f}{row['plain seconds'] * 1e6:>11.1f}"
        note = f"; {row['note']}" if "note" in row else ""
        lines.append(f"{row['speed']:5.2f}{row['target'] or '':>7}{times}  {name_of(row)}{note}")
    misses = [row["speed"] < row["target"] for row in rows if row["target"]]
    return "\n".join([*lines, f"{sum(misses)} of the {len(misses)} rows that have a target are under it."])
