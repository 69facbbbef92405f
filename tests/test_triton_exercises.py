"""The Triton tutorial's first example, and the solutions that `test_ladders.py` does not check."""

import re
import shutil
from pathlib import Path

import geru_triton
from tests.plugins import output_of

TUTORIALS = Path("docs/tutorials").resolve()
SOLUTIONS = (TUTORIALS / "triton-shipped.md").read_text().partition("## Solutions")[2]


def ptx(*options):
    return output_of(TUTORIALS, "show_ptx.py", "triton", *options)


def interpret(folder, script):
    return output_of(folder, "-c", script, TRITON_INTERPRET="1")


def test_a_rung_runs_with_no_gpu():
    script = re.search(r"```py\n(import torch\n.*?)```", (TUTORIALS / "triton.md").read_text(), re.DOTALL)[1]
    assert "1.5000" in interpret(TUTORIALS, script)


def test_an_odd_width_keeps_its_wide_stores_and_loads_y_by_elements():
    even, odd = (ptx("ger", "--dtype=float16", "--shape", "8192", n) for n in ("8192", "8193"))
    assert even.count("st.global.v4") == odd.count("st.global.v4") > 0
    assert even.count("ld.global.v4") == odd.count("ld.global.v4") + 1
    assert odd.count("ld.global.b16") >= even.count("ld.global.b16") + 8


def test_the_scan():
    script = """
import torch, geru
from ladder_triton_solutions import scan
torch.manual_seed(0)
pool, index, (x, out) = torch.randn(4, 21, 75), torch.tensor([3, 1]), torch.randn(2, 3, 2, 21)
(y, query), (alpha, decay), expected = torch.randn(2, 3, 2, 75) / 8, torch.rand(2, 3, 2), pool.clone()
scan(pool, index, x, y, query, alpha, decay, out)
others = {"decay": decay[..., None, None], "probe": y, "query": query, "index": index}
torch.testing.assert_close(out, geru.scan(expected, x, y, alpha, **others, backend="torch"))
torch.testing.assert_close(pool, expected)
"""
    interpret(TUTORIALS, script)


def test_the_counts_of_shuffles():
    assert f"so it has {ptx('step').count('shfl')}." in SOLUTIONS
    assert f"the scan has {ptx('scan').count('shfl')}." in SOLUTIONS


def test_the_added_line(tmp_path):
    source = shutil.copytree(Path(geru_triton.__file__).parent, tmp_path / "geru_triton") / "_recurrent.py"
    line, call = re.search(r"```py\n *(.*)\n", SOLUTIONS)[1], "\n    _store_outputs("
    source.write_text(source.read_text().replace(call, f"\n    {line}{call}", 1))
    script = """
import numpy as np, geru
S, v = np.ones((2, 2)), np.ones(2)
print(geru.step(S, v, v, query=v, backend="triton").tolist(), S.tolist())
"""
    assert interpret(tmp_path, script) == "[-4.0, -4.0] [[2.0, 2.0], [2.0, 2.0]]\n"
    assert output_of(tmp_path, TUTORIALS / "show_ptx.py", "triton", "step") != ptx("step")
