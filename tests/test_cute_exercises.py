"""The answers that the CuTe tutorial gives in words. `test_ladders.py` has the solutions that are kernels."""

import re
import shutil
from pathlib import Path

from cutlass import cute

import geru_cute
from tests.plugins import output_of
from tools.layouts import while_tracing

SOLUTIONS = Path("docs/tutorials/cute-shipped.md").read_text().partition("## Solutions")[2]


def ptx_of_the_step(*options, **environment):
    return output_of(Path.cwd(), "docs/tutorials/show_ptx.py", "cute", "step", *options, **environment)


def test_the_layout_of_the_pieces():
    layouts = []
    while_tracing(lambda: layouts.append(str(cute.zipped_divide(cute.make_layout((4, 16), stride=(16, 1)), (1, 4)))))
    assert f"`{layouts[0]}`" in SOLUTIONS


def test_the_barrier_and_the_added_line(tmp_path):
    plain = ptx_of_the_step()
    assert "bar.sync" not in plain
    assert "bar.sync" in ptx_of_the_step("--column-major")

    source = shutil.copytree(Path(geru_cute.__file__).parent, tmp_path / "geru_cute") / "_recurrent.py"
    line, call = re.search(r"```py\n(.*)\n", SOLUTIONS)[1], "\n    write_outputs(rows, held, totals)"
    source.write_text(source.read_text().replace(call, f"\n    {line}{call}"))
    assert ptx_of_the_step(PYTHONPATH=str(tmp_path)).count("neg.f32") > plain.count("neg.f32")
