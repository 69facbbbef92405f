"""Letting a virtual environment use the packages of this Python, which needs no network."""

import os
import sys
from pathlib import Path

#: The options with which pip then installs the project's own packages on top.
OFFLINE = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")


def lend_packages(environment: Path) -> None:
    """`--system-site-packages` would miss those of a Python that is itself a virtual environment."""
    folders = [
        os.path.abspath(folder) for folder in sys.path if folder and next(Path(folder).glob("*.dist-info"), None)
    ]
    site = next(environment.glob("lib/python*/site-packages"))
    file, text = site / "borrowed.pth", "".join(f"import site; site.addsitedir({f!r})\n" for f in folders)
    if not file.exists() or file.read_text() != text:  # another session may be reading it
        file.write_text(text)
