"""The lines of a text file, compressed or not, or a message that says why it has none."""

import codecs
from collections.abc import Iterator
from pathlib import Path

from xopen import xopen

from plm_jax.errors import UserError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
MAX_DOCUMENT = 128_000_000  # characters

_UNDECODABLE = "\udc80"  # no codec produces a lone surrogate
codecs.register_error("plm-mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))


def read_lines(path: Path, encoding: str, *, in_parts: bool = False) -> Iterator[str]:
    """Lines end in a line feed whatever the file used. One that is too long is refused, or given `in_parts`."""
    number = 0
    try:
        codec = "utf-8-sig" if encoding == "utf-8" else encoding
        with xopen(path, "rt", encoding=codec, errors="plm-mark", threads=0) as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT), ""), 1):
                if _UNDECODABLE in line or "\0" in line:
                    fault = f"is not {encoding} text" if _UNDECODABLE in line else "holds a NUL, which text does not"
                    raise UserError(
                        f"{path}, line {number}: this {fault}. Set data.encoding to the file's encoding (such as "
                        "cp1252, gb18030 or utf-16), mend the line, or leave the file out of the path."
                    )
                if len(line) == MAX_DOCUMENT and not in_parts:
                    raise too_long(path, number)
                yield line
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each decompressor has error types of its own
        raise UserError(f"{path}, line {number + 1}: cannot be read ({error}). Fetch or copy it again.") from None


def too_long(path: Path, line: int, remedy: str = "Split it into several lines") -> UserError:
    return UserError(f"{path}, line {line}: a document of more than {MAX_DOCUMENT:,} characters. {remedy}.")


def head(path: Path, encoding: str, characters: int = 1_000_000) -> list[str]:
    """The first lines, stripped, without the blank ones before and after."""
    lines = []
    for line in read_lines(path, encoding, in_parts=True):
        lines.append(line.strip())
        if (characters := characters - len(line)) <= 0:
            break
    text = "\n".join(lines).strip()
    return text.split("\n") if text else []
