"""The wgpu backend beside cute and the CUDA roof, all in one run. Without CUDA it is timed alone."""

import argparse
import functools
import importlib.metadata
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import geru
from asv_bench import report
from asv_bench.suite import timing, webgpu
from asv_bench.suite.cases import ALPHA, Arrays, Case, Step, Update, check_close, on_host
from asv_bench.suite.products import RankK
from asv_bench.suite.webgpu import Scan

#: The name of the function that each kind of case calls, in `geru` and in `geru.reference`.
OPERATIONS = {Update: "geru", RankK: "rank_k", Step: "step", Scan: "scan"}


def check(case: Case, backend: str, arrays: Arrays, read: Callable[[Any], Any]) -> None:
    """Compare the case's picks after one call with the reference."""

    def picked(array: Any) -> Any:
        """All of a scan's arrays but its state have their tokens first."""
        if isinstance(case, Scan) and array is not arrays["S"]:
            return np.stack([read(array[:, pick]) for pick in case.picks], axis=1).astype(wide)
        return np.stack([read(array[pick]) for pick in case.picks]).astype(wide)

    wide = np.complex128 if "complex" in case.dtype else np.float64
    reference = getattr(geru.reference, OPERATIONS[type(case)])
    if isinstance(case, Step):
        before = {name: picked(array) for name, array in arrays.items() if name != "out"}
        expected = reference(**before, probe=before["y"])
    else:
        A, x, y = arrays.values()
        expected = (reference(picked(A), picked(x), read(y).astype(wide), ALPHA),)
    for output, wanted in zip(case.run(backend, **arrays), expected, strict=True):
        check_close(picked(output), wanted, 2**-8 if output.dtype.itemsize == 2 else 1e-6)


def on_wgpu(case: Case, submits: tuple[int, ...]) -> dict[str, Any]:
    arrays = webgpu.arrays_of(case)
    check(case, "wgpu", arrays, np.asarray)
    seconds = webgpu.device_seconds(functools.partial(case.run, "wgpu", **arrays), submits)
    found = {"wgpu": seconds, "bytes": webgpu.traffic(case, arrays)}
    if isinstance(case, Scan):
        found["steps"] = webgpu.device_seconds(case.as_steps("wgpu", **arrays), submits[:3])
    return found


def by_config(case: Case, submits: tuple[int, ...]) -> dict[str, Any]:
    """The seconds of each config of the best guess's kernel. The results are not checked, as conformance does that."""
    arrays, op = webgpu.arrays_of(case), getattr(geru, OPERATIONS[type(case)])
    arguments = arrays | ({"probe": arrays["y"]} if isinstance(case, Step) else {"alpha": ALPHA})
    configs, seconds = geru.plan(op=op, backend="wgpu", **arguments).configs, {}
    block = "{tiles_per_block} tiles of {tile_m}×{tile_n}" if isinstance(case, RankK) else "{rows_per_thread} rows each"
    for config in (config for config in configs if config.get("kernel") == configs[0].get("kernel")):
        plan = geru.plan(op=op, backend="wgpu", config=config, **arguments)
        name = ("{threads} threads, " + block).format(**config)
        seconds[name] = webgpu.device_seconds(functools.partial(plan, **arguments), submits)
    return {"configs": seconds}


def on_cute(case: Case) -> dict[str, Any]:
    if isinstance(case, RankK | Scan):  # it runs those on tensor cores, which WebGPU does not offer
        return {}
    call, sets = functools.partial(case.run, "cute"), timing.sets_of(case)
    check(case, "cute", sets[0], on_host)
    return {"cute": timing.device_seconds(call, sets)}


def table(results: dict[str, Any]) -> str:
    def row(name: str, found: dict[str, float]) -> list[str]:
        shares = (f"{found['bytes'] / found[b] / results['roof']:.3f}" if b in found else "" for b in backends)
        return [name, f"{found['wgpu'] * 1e6:.1f}", f"{found['bytes'] / found['wgpu'] / 1e9:.1f}", *shares]

    backends = ["wgpu", "cute"] if "roof" in results else []
    header = [results["adapter"], "µs", "GB/s", *(f"{name} ÷ roof" for name in backends)]
    rows = []
    for name, found in results["cases"].items():
        if "wgpu" in found:
            rows.append(row(name, found))
            others = {"as a step for each token": found["steps"]} if "steps" in found else {}
            for config, seconds in (others | found.get("configs", {})).items():
                rows.append(row(f"… {config}", {"wgpu": seconds, "bytes": found["bytes"]}))
    host = ([name, f"{seconds * 1e6:.1f}"] for name, seconds in results["host"].items())
    tables = report.markdown(header, rows), report.markdown(["Call", "µs on the host"], host)
    return "\n\n".join(tables) if results["host"] else tables[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="nox -s compare-wgpu --", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("build/compare-wgpu"), help="the folder for the results")
    parser.add_argument("--small", action="store_true", help="tiny arrays and few calls, for a software driver")
    parser.add_argument("--configs", action="store_true", help="also time the other shapes of block of each case")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="just the cases with one of these in their names")
    options, backends = parser.parse_args(), geru.backends()
    if not backends["wgpu"].available:
        sys.exit(f"nothing was compared: {backends['wgpu'].reason}")
    has_cute, cases, failures = "cute" in backends and backends["cute"].available, webgpu.CASES, []
    if options.only:
        cases = [case for case in cases if any(text in case.name for text in options.only)]
    if options.small:
        cases = [
            replace(case, shape=tuple(n if n <= 128 else n % 7 + n // 8192 + 3 for n in case.shape)) for case in cases
        ]

    info = webgpu.adapter_info()
    results: dict[str, Any] = {"adapter": f"{info['device']}, {info['backend_type']}", "driver": info["description"]}
    results |= {"wgpu": importlib.metadata.version("wgpu"), "cases": {case.name: {} for case in cases}}

    def measure(backend: str, how: Callable[[Case], dict[str, Any]]) -> None:
        for case in cases:
            try:
                results["cases"][case.name] |= how(case)
            except Exception as error:  # reported at the end, so that the other figures are not lost
                failures.append(f"{case.name}, {backend}: {error!r}")
                results["failures"] = failures
            report.write_json(results, options.out / "wgpu.json")

    results["host"] = {} if options.only else webgpu.host_seconds(20) if options.small else webgpu.host_seconds()
    submits = (2,) if options.small else webgpu.SUBMITS
    measure("wgpu", functools.partial(on_wgpu, submits=submits))
    if options.configs:
        measure("configs", functools.partial(by_config, submits=submits[:3]))
    if has_cute:
        import torch

        results |= {"card": torch.cuda.get_device_name(), "roof": timing.roof()}
        measure("cute", on_cute)
    print(table(results))
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
