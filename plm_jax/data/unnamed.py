"""The columns of a table without a header, judged by what its first rows hold."""

import collections
import dataclasses
import re

from plm_jax.data.columns import Columns, Needs, given_columns
from plm_jax.data.tables import Row
from plm_jax.errors import UserError
from plm_jax.settings import Reading

_SENTENCE = re.compile(r"\S\s+\S+\s+\S|.{25}|[.!?。！？]$")  # and so no column's name


def by_position(kind: str, top: list[Row], names: list[str], reading: Reading, needs: Needs) -> Needs:
    """Returns `needs` with the columns to take, or asks where the first row may be a header or they are unclear."""
    cells = {name: [str(row.get(name)).strip() for _, row in top] for name in names}
    if _fits(needs, cells):
        return needs
    if (found := (_in_conll if kind == "conll" else _in_table)(cells, given_columns(reading), needs)) is not None:
        return dataclasses.replace(needs, remembered=found)
    listed = ", ".join(repr(own[0][:40]) for own in list(cells.values())[:30])
    what, keys = ("texts", "data.text, data.text_pair") if needs.pair else ("text", "data.text")
    raise UserError(
        f"{top[0][0]}: it is not clear which columns hold the {what} and the label. The first row has {listed}. If "
        f"those are names, give them as {keys} and data.label. If the file has no header, give column numbers from 1."
    )


def _in_conll(cells: dict[str, list[str]], given: Columns, needs: Needs) -> Columns | None:
    """Files that count their words often have further columns after the tag."""
    counts = len(cells) > 2 and all(map(str.isdecimal, cells["1"]))
    if counts and len(cells) > 3 and needs.labelled and "label" not in given:
        return None
    return {"text": ["2" if counts else "1"], "label": list(cells)[1:][-1:]}


def _in_table(cells: dict[str, list[str]], given: Columns, needs: Needs) -> Columns | None:
    candidates = list(cells)[-1:] if needs.words else cells
    labels = [name for name in candidates if _holds_labels(cells[name], needs)]
    if len(cells) == 2 and len(labels) == 1 and not needs.pair:
        return {"label": labels, "text": sorted({*cells} - {*labels})}
    opens_with_data = any(_SENTENCE.search(own[0]) for own in cells.values())
    if "text" not in given:
        return {} if len(cells) == 1 and opens_with_data else None
    label = given.get("label", [""])[0] if needs.labelled else ""
    return {} if opens_with_data or not label or label in labels else None


def _fits(needs: Needs, cells: dict[str, list[str]]) -> bool:
    """Whether it is laid out like the training file: the model's labels stand where they stood there."""
    labels = cells.get((needs.remembered.get("label") or [""])[0], [])
    known = [needs.is_label(label) or needs.is_label(label.partition(" ")[0]) for label in labels]
    return bool(known) and known[0] and sum(known) > 0.9 * len(known)


def _holds_labels(values: list[str], needs: Needs) -> bool:
    counts = collections.Counter(map(str.casefold, values))
    if all(re.fullmatch(r"[-+]?[\d.,]+", value) for value in counts):
        return True
    if needs.words:  # a sentence's tags seldom repeat
        return needs.labelled and len(values[0].split()) > 1
    return counts[values[0].casefold()] > 1 and len(counts) <= 0.7 * len(values)
