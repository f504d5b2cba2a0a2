"""Writes settings.md from the settings' types. A field's meaning is the comment beside it, or on the line above."""

import inspect
import re
from pathlib import Path

from plm_jax.objective import objectives
from plm_jax.selftrain.settings import SelfTraining
from plm_jax.settings import Settings

PAGE = Path(__file__).with_suffix(".md")
OPENING = """\
<!-- Written by `python docs/settings.py`, from the types. -->

# Settings

A config is YAML. `extends` names a preset, or a file relative to this one. Keys may be nested or dotted. Overrides on
the command line come last; a list or mapping is written as in YAML, and `null` unsets a key. An unknown key is an error
that names the nearest one.

```yaml
extends: fast
steps: 20_000
model.size: small
optimizer:
  lr: 2e-3
```

The defaults below hold where the preset says nothing. [Training](training.md) explains the keys without a section.
"""
SECTIONS = {
    "model": "What is unset follows from `size` and `style`.",
    "tokenizer": "See [The tokenizer](data.md#the-tokenizer).",
    "data": "See [Your text](data.md) and [Labelled files](labelled-files.md).",
    "probe": "See [Probing](training.md#probing).",
    "hardware": "What is unset follows from the machine; see [Scaling](scaling.md).",
    "bank": "This and the next two are for [self-training](self-training.md); all other keys describe its teacher.",
}
BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}
KINDS = {"string": "text", "boolean": "true or false", "array": "list", "object": "section"}


def meaning(kind, name):
    for source in map(inspect.getsource, (own for own in kind.__mro__ if issubclass(own, Settings))):
        if found := re.search(rf"^(?:    # (.*)\n)?    {name}: .*?(?:  # (.*))?$", source, re.MULTILINE):
            return found[1] or found[2]


def values(schema):
    if "anyOf" in schema:
        return " or ".join(values(own) for own in schema["anyOf"] if own.get("type") != "null")
    if "enum" in schema:
        return ", ".join(f"`{value}`" for value in schema["enum"])
    bounds = [f"{sign} {schema[key]:,.10g}" for key, sign in BOUNDS.items() if key in schema]
    return f"{KINDS.get(schema['type'], schema['type'])} {', '.join(bounds)}".strip()


def default(value):
    if isinstance(value, bool | int | float):
        return str(value).lower() if isinstance(value, bool) else f"{value:,.6g}"
    return f"`{value}`" if isinstance(value, str) else ""


def rows(kind, prefix):
    schemas = kind.model_json_schema()["properties"]
    for name, field in kind.model_fields.items():
        if not isinstance(field.default, Settings):
            said = meaning(kind, name)
            assert said, f"{kind.__name__}.{name} needs a comment"
            allowed = "up to a year" if name == "time" else values(schemas[name])  # it is kept in seconds
            yield f"| `{prefix}{name}` | {allowed} | {default(field.default)} | {said} |"


def table(lines, *more):
    titles = "Key", "Values", "Default", "Meaning", *more
    return "\n".join([f"| {' | '.join(titles)} |", "|---" * len(titles) + "|", *lines])


def page():
    parts = [OPENING + "\n" + table(rows(SelfTraining, ""))]
    for name, field in SelfTraining.model_fields.items():
        if isinstance(field.default, Settings):
            parts += [f"## {name}", SECTIONS.get(name), table(rows(type(field.default), f"{name}."))]
    takers = {}
    for name, kind in objectives().items():
        if kind.__module__.startswith("plm_jax."):
            for row in rows(kind.Settings, "objective."):
                takers.setdefault(row, []).append(f"`{name}`")
    parts += [
        "## objective",
        "`objective.name` chooses a [method](methods.md) or a [task](tasks.md); by default `mlm`.",
        table(sorted(f"{row} {', '.join(sorted(names))} |" for row, names in takers.items()), "Of"),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
