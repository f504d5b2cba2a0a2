"""From a preset or YAML file, the files it extends and `key=value` overrides to one validated `Config`."""

import dataclasses
import difflib
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from plm_jax.bucket import locate, name_of
from plm_jax.errors import UserError
from plm_jax.settings import LENGTH_KEYS, SOURCE_KEYS, Config, parse

_PACKAGE = Path(__file__).parent
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

# Their mappings are keyed by paths, which may hold dots.
_WHOLE_VALUES = {f"data.{key}" for key in (*SOURCE_KEYS, "bank", "test")}
# Setting a key unsets the inherited ones beside it.
_ALTERNATIVES: dict[str, tuple[str, ...]] = {key: own for own in (LENGTH_KEYS, ("init", "branch")) for key in own}
_ALTERNATIVES["optimizer.lr"] = ("optimizer.lr_batch_size",)
_TOO_DEEP = "this value is nested more deeply than any setting."
_REQUIRED = "???"
_NULLS = ("", "~", "null", "none")


@dataclasses.dataclass(frozen=True)
class _Entry:
    value: Any
    origin: str = ""  # file and line
    from_preset: bool = False


@dataclasses.dataclass(frozen=True)
class Request:
    """A config, with what its makers typed: that tells a choice from a preset's default."""

    config: Config
    typed: frozenset[str]
    origins: Mapping[str, str]


def presets() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.yaml"))


def load_config(
    name: str | os.PathLike[str], overrides: Mapping[str, Any], with_bank: type[Config] | None = None
) -> Request:
    """`with_bank` is the type of a config that has `data.bank`, where the caller takes one."""
    path = _locate(str(name), Path())
    entries = {"out": _Entry(f"runs/{path.stem}", from_preset=True)}
    for layer in [*_layers(path, ()), {key: _Entry(value) for key, value in flatten(overrides)}]:
        unset = {other for key in layer for other in _ALTERNATIVES.get(key, ())}
        entries = {key: entry for key, entry in entries.items() if key not in unset} | layer
    if "data.bank" in entries and not with_bank:
        raise UserError(f"With data.bank, {name} is a config for self-training. Run it with plm self-train.")
    if missing := [key for key, entry in entries.items() if entry.value == _REQUIRED]:
        raise UserError(f"{name} needs a value for {missing[0]}. Add {missing[0]}=... to the command.")
    origins = {key: entry.origin for key, entry in entries.items()}
    kind = with_bank if with_bank and "data.bank" in entries else Config
    config = parse(kind, nest({key: entry.value for key, entry in entries.items()}), origins=origins)
    if full := config.optimizer.lr_batch_size:  # a large batch's rate would wreck a model at a small batch
        scaled = config.optimizer.lr * math.sqrt(min(1, config.batch_size / full))
        config = config.with_optimizer(lr=scaled, lr_batch_size=None)
    return Request(config, frozenset(key for key, entry in entries.items() if not entry.from_preset), origins)


def parse_overrides(arguments: list[str]) -> dict[str, Any]:
    """Values stay text until their key's type is known, so `out=007` and `data.text=no` mean what they say."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise UserError(f"'{argument}' is not of the form key=value. Write no spaces around '='.")
        if text.startswith(("[", "{")):
            overrides[key] = _value(_compose(text, argument), argument)
        else:
            overrides[key] = None if text.lower() in _NULLS else text
    return overrides


def flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping) and key not in _WHOLE_VALUES:
            yield from flatten(value, f"{key}.")
        else:
            yield key, name_of(value) if isinstance(value, os.PathLike) or hasattr(value, "fs") else value


def dump_config(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def _locate(name: str, folder: Path) -> Path:
    if (path := locate(name) if "://" in name else folder / name).is_file():
        return path
    if name in presets():
        return PRESETS / f"{name}.yaml"
    hint = "".join(f" Did you mean '{match}'?" for match in difflib.get_close_matches(name, presets(), 1))
    raise UserError(f"'{path}' is neither a config file nor a preset ({', '.join(presets())}).{hint}")


def _layers(path: Path, children: tuple[Path, ...]) -> list[dict[str, _Entry]]:
    """The settings of each file in the `extends` chain, oldest ancestor first."""
    if path.resolve() in children:
        raise UserError(f"{path} extends itself. Remove one `extends` from: {', '.join(map(str, children))}.")
    layer: dict[str, _Entry] = {}
    for key, node, line in _walk(_compose(path.read_bytes(), str(path)), path, ""):
        origin = f"{path}, line {line}"
        if key in layer:
            raise UserError(f"{origin}: '{key}' is set twice. Keep one.")
        layer[key] = _Entry(_value(node, origin), origin, from_preset=path.parent == PRESETS)
    if (parent := layer.pop("extends", None)) is None:
        return [layer]
    return [*_layers(_locate(str(parent.value), path.parent), (*children, path.resolve())), layer]


def _compose(text: str | bytes, origin: str) -> yaml.Node | None:
    try:
        return yaml.compose(text, Loader=yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{origin}, line {line}: not valid YAML: {error.problem}.") from None
    except RecursionError:
        raise UserError(f"{origin[:200]}: {_TOO_DEEP}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from None


def _walk(node: yaml.Node | None, path: Path, prefix: str) -> Iterator[tuple[str, yaml.Node, int]]:
    if not isinstance(node, yaml.MappingNode):
        raise UserError(f"{path} must hold `key: value` lines, such as `extends: fast`.")
    for name, value in node.value:
        key = f"{prefix}{name.value}"
        if isinstance(value, yaml.MappingNode) and key not in _WHOLE_VALUES and key.count(".") < 3:
            yield from _walk(value, path, f"{key}.")
        else:
            yield key, value, name.start_mark.line + 1


def _value(node: yaml.Node | None, origin: str, depth: int = 0) -> Any:
    if depth > 3:
        raise UserError(f"{origin}: {_TOO_DEEP}")
    if isinstance(node, yaml.MappingNode):
        return {str(name.value): _value(value, origin, depth + 1) for name, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_value(item, origin, depth + 1) for item in node.value]
    assert isinstance(node, yaml.ScalarNode)
    return None if not node.style and node.value.lower() in _NULLS else node.value


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        section = nested
        for part in sections:
            section = section.setdefault(part, {})
            if not isinstance(section, dict):
                raise UserError(f"'{key}' cannot be set, because '{part}' was given a single value. Remove one.")
        section[name] = value
    return nested
