"""Each page's blocks that are marked `python` run, in order."""

import re
from pathlib import Path

import pytest

BLOCKS = {
    str(page): re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    for page in [Path("README.md"), *sorted(Path("docs").rglob("*.md"))]
}


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_examples_run(page):
    exec(compile("\n".join(BLOCKS[page]), page, "exec"), {})
