"""The columns of a table without a header, judged by what its first rows hold."""

import collections
import dataclasses
import re

from plm_jax.data.columns import Needs, given_columns
from plm_jax.data.tables import Row
from plm_jax.errors import UserError
from plm_jax.settings import Reading


def by_position(kind: str, top: list[Row], names: list[str], reading: Reading, needs: Needs) -> Needs:
    """Returns `needs` with the columns to take, or asks where the first row may be a header or they are unclear."""
    cells = {name: [str(row.get(name)).strip() for _, row in top] for name in names}
    given = given_columns(reading)
    if kind == "conll":
        counts = len(names) > 2 and all(map(str.isdecimal, cells["1"]))
        found = {"text": ["2" if counts else "1"], "label": names[1:][-1:]}
        if _fits(needs, cells):
            return needs
        if not (counts and len(names) > 3 and needs.labelled and "label" not in given):
            return dataclasses.replace(needs, remembered=found)
    else:
        labels = [
            name for name in names if _holds_labels(cells[name], needs) and (name == names[-1] or not needs.words)
        ]
        opens_with_data = any(
            len(own[0].split()) > 2 or len(own[0]) > 24 or own[0][-1:] in ".!?。！？"
            for own in cells.values()
            if own[0]
        )
        if _fits(needs, cells):
            return needs
        if len(names) == 2 and len(labels) == 1 and not needs.pair:
            return dataclasses.replace(needs, remembered={"label": labels, "text": sorted({*names} - {*labels})})
        label = given.get("label", [""])[0] if needs.labelled else ""
        if ("text" in given and (label in labels or opens_with_data or not label)) or (
            len(names) == 1 and opens_with_data
        ):
            return dataclasses.replace(needs, remembered={})
    listed = ", ".join(repr(own[0][:40]) for own in list(cells.values())[:30])
    raise UserError(
        f"{top[0][0]}: it is not clear which columns hold the text and the label. The first row has {listed}. If those "
        "are names, give them as data.text and data.label. If the file has no header, give column numbers from 1."
    )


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
