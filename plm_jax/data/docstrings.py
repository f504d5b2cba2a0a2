"""The demo's corpus: the docstrings of Python and of the installed packages, found without importing them."""

import re
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from plm_jax.data.plain import unwrap

# Parsing every file would take a minute; this takes a second.
_DOCSTRING = re.compile(r':\n\s*r?"""(.*?)"""', re.DOTALL)
_SESSION = re.compile(r"^>>>.*(\n.+)*|^[-=~^]{3,}$", re.MULTILINE)
_LEFT_OUT = {"test", "tests", "idle_test", "site-packages", "plm_jax", "google"}  # generated clients repeat themselves


def python_files() -> list[Path]:
    roots = sorted({Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib")})
    return [
        path
        for root in roots
        for path in sorted(root.rglob("*.py"))
        if _LEFT_OUT.isdisjoint(path.relative_to(root).parts)
    ]


def read_docstrings(path: Path) -> Iterator[str]:
    for docstring in _DOCSTRING.findall(path.read_text("utf-8", errors="replace")):
        stripped = "\n".join(" ".join(line.split()) for line in docstring.split("\n"))
        yield unwrap(_SESSION.sub("", stripped))
