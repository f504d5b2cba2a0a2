"""A cell's value as a text, a list or a number, however the file's format had to write it."""

import ast
import math
import re
import unicodedata
from typing import Any

from plm_jax.errors import UserError

_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,]+""")
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_text(value: Any, where: object) -> str:
    if isinstance(value, str):  # JSON can hold half of an emoji, which no tokenizer takes
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return str(value)
    raise UserError(f"{where}: expected text, found {str(value)[:40]}. Name the right column, as with data.text.")


def as_list(value: Any) -> list[Any] | None:
    """A list, or a cell that spells one as JSON, Python or NumPy would. None for anything else."""
    if not isinstance(value, str):
        return list(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else None
    if not re.fullmatch(r"""\[\s*(['"\d].*['"\d]\s*,?|\d)?\s*\]""", value.strip(), re.DOTALL):
        return None
    try:
        items = [ast.literal_eval(item) for item in _ITEM.findall(value.strip()[1:-1])]
    except (ValueError, SyntaxError):
        return None
    # JSON writes an emoji as two escapes, which Python keeps apart.
    return [i.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if isinstance(i, str) else i for i in items]


def as_number(value: Any, where: object) -> float:
    text = unicodedata.normalize("NFKC", str(value)).strip().replace("\N{MINUS SIGN}", "-")
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise UserError(f"{where}: the comma in {text} may mark decimals or thousands. Write a point, or no mark.")
    if grouped := re.fullmatch(r"[-+]?\d{1,3}(?:([,. ])\d{3})(?:\1\d{3})*((?!\1)[.,]\d+)?", text):
        is_clear = grouped[2] or grouped[1] == " " or text.count(grouped[1]) > 1
        text = text.replace(grouped[1], "") if is_clear else text
    try:
        number = float(text.replace(",", "." if re.fullmatch(r"[-+]?\d+,\d+", text) else ","))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"{where}: {text[:40]!r} is not a plain number. Mend it, or name another column in data.label.")
    return number
