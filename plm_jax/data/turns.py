"""A conversation's turns, as chat programs and Schema-Guided Dialogue write them."""

import ast
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from plm_jax.data.cells import as_text
from plm_jax.data.columns import plain
from plm_jax.errors import UserError

ROLES = 8  # that a network tells apart
_KNOWN = (
    "user human customer client 用户 客户",
    "assistant gpt bot agent model 客服 助手",
    "system developer",
    "tool function",
)
_ROLE_KEYS, _TEXT_KEYS = ("role", "speaker", "from"), ("content", "utterance", "text", "value")
_SPELLED = re.compile(r"""\s*\[\s*\{(?=\s*["']).*?["'](role|speaker|from)["']\s*:""", re.I | re.S)  # as JSON or Python


class Turn(NamedTuple):
    role: str
    content: str


def as_turns(cell: Any, where: object) -> tuple[Turn, ...] | None:
    """None unless it is a list of mappings, or spells one. Turns without text, such as tool calls, go."""
    if isinstance(cell, str) and _SPELLED.match(cell):
        try:
            cell = (ast.literal_eval if cell.lstrip("[{ \n\t")[0] == "'" else json.loads)(cell.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return None
    if not (isinstance(cell, list) and all(isinstance(each, Mapping) for each in cell)):
        return None
    turns = (_turn({plain(str(key)): value for key, value in each.items()}, where) for each in cell)
    return tuple(turn for turn in turns if turn.content)


def _turn(fields: Mapping[str, Any], where: object) -> Turn:
    role_key, text_key = (next((key for key in keys if key in fields), None) for keys in (_ROLE_KEYS, _TEXT_KEYS))
    if not role_key or not (text_key or {"toolcalls", "functioncall"} & fields.keys()):
        raise UserError(f"{where}: a turn has {', '.join(fields) or 'no fields'}. Give each a role and a content.")
    role, text = as_text(fields[role_key], where).strip().casefold(), fields.get(text_key or "")
    if isinstance(text, list):  # of parts, some of which are images or sound
        text = " ".join(as_text(part.get("text") if isinstance(part, Mapping) else part, where) for part in text)
    elif isinstance(text, Mapping):  # a tool's result
        text = json.dumps(text, ensure_ascii=False, default=str)
    # As a speaker, the system is the assistant. As a role, it gives instructions.
    return Turn(
        "assistant" if (role_key, role) == ("speaker", "system") else role, " ".join(as_text(text, where).split())
    )


def role_numbers(turns: tuple[Turn, ...]) -> list[int]:
    """Usual roles have fixed numbers. Other speakers take the free ones as they appear, and at last share one."""
    roles = dict.fromkeys(turn.role for turn in turns)
    numbers = {role: number for number, names in enumerate(_KNOWN) for role in roles if role in names.split()}
    free = iter([number for number in range(ROLES) if number not in numbers.values()])
    numbers |= {role: next(free, ROLES - 1) for role in roles if role not in numbers}
    return [numbers[turn.role] for turn in turns]
