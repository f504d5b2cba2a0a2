"""Which columns of a labelled table hold the text, its partner, the choices and the label."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence

from plm_jax.errors import UserError
from plm_jax.settings import Reading

Columns = dict[str, list[str]]  # by role: text, text_pair, choices, label and id

# Usual names are written without case, spaces or punctuation. Each string is a rank; two of one rank are ambiguous.
CONVERSATIONS = "messages turns conversations conversation dialogue dialog chat"
TEXTS = (
    "text",
    "sentence texta content body review comment tweet message utterance document article paragraph reviewtext "
    "commenttext tweettext phrase 文本 内容 评论 句子",
    "评论内容 评价内容 文本内容 正文",
    "question query title headline description abstract input 标题",
)
PAIRS = (
    "text textpair",
    "sentence1 sentence2",
    "texta textb",
    "text1 text2",
    "sentencea sentenceb",
    "sent1 sent2",
    "premise hypothesis",
    "question1 question2",
    "1string 2string",
    "question sentence",
    "question passage",
    "question context",
    "question answer",
    "query passage",
    "query document",
)
_IDS = ("id", "idx index uid guid inputstoryid dialogueid conversationid", "序号 编号")
_SERIAL = re.compile(r"|id|idx|index|uid|guid|no|nr|序号|编号|unnamed\d*|.*[^a-z]id")  # never taken for lack of another
_CHOICE_LISTS = ("choices options endings candidates alternatives",)
_CHOICE = re.compile(r"(choice|option|ending|alternative|answer|sol|randomfifthsentencequiz|选项)(\d+|[a-h])|a\d|[a-h]")
_STORY = re.compile(r"inputsentence\d")
_WHAT = {"text": "the text", "text_pair": "the second text", "choices": "the choices", "label": "the label"}


@dataclasses.dataclass(frozen=True)
class Needs:
    """What a task asks of a file."""

    labels: Sequence[str] = ()
    texts: Sequence[str] = TEXTS
    pairs: Sequence[str] = PAIRS
    with_label: str = ""  # a column that belongs to the label, where the file has it
    joined: Sequence[str] = ()  # columns that together are one text
    pair: bool | None = None  # None takes a pair where the file has one
    choices: bool = False
    words: bool = False  # a text is a list of words, and a file may give each a row
    labelled: bool = True
    label_is_optional: bool = False
    scores: bool = False  # soft labels, where a record has them
    remembered: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)  # the training file's columns
    is_label: Callable[[str], bool] = lambda _: False  # tells a labelled text file from a plain one


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def given_columns(reading: Reading) -> Columns:
    values = {role: getattr(reading, role) for role in _WHAT}
    return {role: [value] if isinstance(value, str) else list(value) for role, value in values.items() if value}


def familiar_names(cells: Sequence[str], reading: Reading, needs: Needs) -> int:
    """How many a row has, if it may be a header. One alone may be a word of the data, unless the rest follows."""
    given = [name for names in given_columns(reading).values() for name in names]
    usual = " ".join([*needs.labels, *needs.texts, *needs.pairs, *needs.joined, *_CHOICE_LISTS, *_IDS]).split()
    own = [*given, *(name for names in needs.remembered.values() for name in names)]
    familiar = {*usual, *(plain(name) for name in own if not name.isdecimal())} - {""}
    hits = sum(name in familiar or bool(_STORY.fullmatch(name)) for name in map(plain, cells))
    if hits != 1 or any(map(str.isdecimal, given)):
        return hits if hits > 1 or len(cells) == 1 else 0
    try:
        return bool(find_columns(cells, reading, needs, ""))
    except UserError:
        return not any(plain(cell).isdecimal() or len(cell) > 40 for cell in cells) and len(cells) > 2


def find_columns(names: Sequence[str], reading: Reading, needs: Needs, where: object) -> Columns:
    """What the user named; then the training file's columns; then usual names; then the only column left."""
    table = _Table(names, where)
    found = {role: [table.given(role, name) for name in own] for role, own in given_columns(reading).items()}
    for role in "text_pair", "choices":
        if role in found and not (needs.choices if role == "choices" else needs.pair is not False):
            raise UserError(f"data.{role} names a column, but this model or task takes no such thing. Leave it out.")

    def free() -> list[str]:
        return [name for name in names if all(name not in own for own in found.values())]

    if needs.pair is False and "text" not in found and "text_pair" in names:
        raise UserError(f"{where}: this is a pair of texts, and the model takes one. Name it with data.text.")
    numbered = sorted((name for name in free() if _CHOICE.fullmatch(plain(name))), key=lambda n: (len(n), plain(n)))
    if needs.choices and "choices" not in found and (usual := _ranked(_CHOICE_LISTS, free()) or numbered):
        found["choices"] = usual
    for role, own in needs.remembered.items():
        if role not in found and (same := _all_of(own, free())):
            found[role] = same
        elif role == "text" and role not in found and not needs.choices and any(_all_of([n], names) for n in own):
            raise table.fault(f"the model was trained on {' + '.join(map(repr, own))} together", role)
    if "text" not in found and needs.pair is not False:
        pairs = filter(None, (_all_of(pair.split(), free() + found.get("text_pair", [])) for pair in needs.pairs))
        if pair := next((each for each in pairs if found.get("text_pair", each[1:]) == each[1:]), None):
            found |= {"text": pair[:1], "text_pair": pair[1:]}
    if "text" not in found:
        story = [name for name in names if needs.choices and _STORY.fullmatch(plain(name))]
        joined = next(filter(None, (_all_of(own.split(), free()) for own in needs.joined)), story)
        found["text"] = joined or _ranked(needs.texts, free())
    if needs.pair and "text_pair" not in found:
        found["text_pair"] = _ranked([" ".join(pair.split()[1] for pair in needs.pairs)], free())
    if "label" not in found:
        found["label"] = _ranked(needs.labels, free())

    if len(found["label"]) == 1:
        found["label"] = found["label"] + _ranked([needs.with_label], free())

    required = ["text", *["text_pair"] * bool(needs.pair), *["choices"] * needs.choices]
    required += ["label"] * (needs.labelled and not needs.label_is_optional)
    missing = [role for role in required if not found.get(role)]
    left = [name for name in free() if not _SERIAL.fullmatch(name.strip().casefold().replace(": ", ""))]
    if len(missing) == len(left) == 1 and missing[0] in ("text", "label"):
        found[missing.pop()] = left
    if missing:
        raise table.fault(f"it is not clear which column holds {_WHAT[missing[0]]}", missing[0])
    return {role: own for role, own in (found | {"id": _ranked(_IDS, free())}).items() if own}


def _all_of(wanted: Sequence[str], names: Sequence[str]) -> list[str]:
    matches = [[name for name in names if plain(name) == plain(each)] for each in wanted]
    return [own[0] for own in matches] if all(len(own) == 1 for own in matches) else []


def _ranked(ranks: Sequence[str], names: Sequence[str]) -> list[str]:
    matches = next(filter(None, ([name for name in names if plain(name) in rank.split()] for rank in ranks)), [])
    return matches if len(matches) == 1 else []


@dataclasses.dataclass(frozen=True)
class _Table:
    names: Sequence[str]
    where: object

    def given(self, role: str, wanted: str) -> str:
        matches = [name for name in self.names if name == wanted] or _all_of([wanted], self.names)
        if not matches and wanted.isdecimal() and 0 < int(wanted) <= len(self.names):
            matches = [name for name in self.names if name == self.names[int(wanted) - 1]]
        if len(matches) != 1:
            raise self.fault(f"there is {'more than one' if matches else 'no'} column '{wanted}'", role)
        return matches[0]

    def fault(self, problem: str, role: str) -> UserError:
        listed = ", ".join(repr(name[:40]) for name in self.names[:30])
        return UserError(f"{self.where}: {problem}. The columns are {listed}. Name it with data.{role}.")
