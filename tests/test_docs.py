"""Each page's blocks that are marked `python` run, in order, and the figures agree with what is said of them."""

import json
import re
from pathlib import Path

import pytest

import geru

BLOCKS = {
    str(page): re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    for page in [Path("README.md"), *sorted(Path("packages").glob("*/README.md")), *sorted(Path("docs").rglob("*.md"))]
}

#: A package's README may need its backend.
NEEDS = {f"packages/geru-{name}/README.md": name for name in ("cupy", "cute", "triton", "wgpu")}


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_examples_run(page):
    if page in NEEDS and (reason := geru.backends()[NEEDS[page]].reason):
        pytest.skip(reason)
    exec(compile("\n".join(BLOCKS[page]), page, "exec"), {})


def test_the_page_on_performance_names_the_card_of_all_its_figures():
    names = "compare", "engines", "host-time", "atlas"
    [card] = {json.loads(Path(f"docs/data/{name}.json").read_text())["card"] for name in names}
    assert card in Path("docs/performance.md").read_text()
