"""What a model's files say of its head: the task and labels in config.json, and sentence-transformers' pooling."""

import json
import re
from pathlib import Path
from typing import Any

from plm_jax.errors import UserError
from plm_jax.hub.configs import OWN_KEY, Published
from plm_jax.models.architecture import Architecture

MODULES, SENTENCE_CONFIG = "modules.json", "sentence_bert_config.json"
_TASKS = {
    "ForSequenceClassification": "classify",
    "ForTokenClassification": "tag",
    "ForQuestionAnswering": "span",
    "ForMultipleChoice": "choice",
}
_POOLINGS = {"pooling_mode_mean_tokens": "mean", "pooling_mode_cls_token": "cls"}


def class_ending(config: Published) -> str | None:
    """In transformers a decoder's task heads are not the paper's, and BART's read its decoder. They are left."""
    kind = _class(config)
    return next((ending for ending in _TASKS if kind.endswith(ending) and not re.search("GPT|Bart", kind)), None)


def _class(config: Published) -> str:
    return str((config.get("architectures") or [""])[0])


def read_objective(config: Published, arch: Architecture) -> dict[str, Any]:
    name = "gpt" if arch.causal else "electra" if _class(config) == "ElectraForPreTraining" else "mlm"
    return _read_task(config) or {"name": name}


def output_names(config: Published) -> list[str]:
    if (ending := class_ending(config)) in ("ForQuestionAnswering", "ForMultipleChoice"):
        return ["start", "end"] if ending == "ForQuestionAnswering" else ["score"]
    names = config.get("id2label") or {}
    return [str(names.get(str(index), f"LABEL_{index}")) for index in range(len(names) or config.get("num_labels", 2))]


def _read_task(config: Published) -> dict[str, Any] | None:
    """The `objective` section of a fine-tuned model."""
    if (ending := class_ending(config)) is None:
        return None
    name, labels, problem = _TASKS[ending], output_names(config), config.get("problem_type")
    own: dict[str, Any] = {"labels": labels} if name in ("classify", "tag") else {}
    if name == "classify" and (len(labels) == 1 or problem == "regression"):
        if len(labels) > 1:
            return None
        name, own = "regress", {"mean": 0, "scale": 1}
    elif name == "classify":
        own["multi_label"] = problem == "multi_label_classification"
    return config.get(OWN_KEY, {}).get("objective", {}) | own | {"name": name}


def write_task(section: dict[str, Any], outputs: int, seq_len: int) -> Published:
    """transformers keeps a key that it does not know, so our own settings survive a trip through it."""
    labels = section.get("labels") or [f"LABEL_{index}" for index in range(outputs)]
    config = {"id2label": dict(enumerate(labels)), "label2id": {name: index for index, name in enumerate(labels)}}
    own = {key: value for key, value in section.items() if key != "labels"}
    problem = "multi_label_classification" if own.get("multi_label") else "regression" if "scale" in own else None
    return config | {OWN_KEY: {"seq_len": seq_len, "objective": own}} | ({"problem_type": problem} if problem else {})


def pooling_files(folder: Path) -> list[str]:
    modules = json.loads((folder / MODULES).read_bytes())
    return [f"{Path(each['path']).name}/config.json" for each in modules if each["type"].endswith("Pooling")]


def write_pooling(settings: dict[str, Any], width: int, seq_len: int) -> dict[str, bytes]:
    """The files by which sentence-transformers, and we, embed as the model was trained to."""
    kinds = {"": "Transformer", "1_Pooling": "Pooling"} | (
        {"2_Normalize": "Normalize"} if settings["normalize"] else {}
    )
    modes = {key: pooling == settings["pooling"] for key, pooling in _POOLINGS.items()}
    contents = {
        MODULES: [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for index, (path, kind) in enumerate(kinds.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": width} | modes,
        SENTENCE_CONFIG: {"max_seq_length": seq_len},
    }
    return {name: json.dumps(content, indent=1).encode() for name, content in contents.items()}


def read_pooling(folder: Path, origin: str) -> tuple[dict[str, Any], int | None]:
    """The settings with which a sentence-transformers model embeds, and its longest input."""
    if not (folder / MODULES).exists():
        return {}, None
    try:
        kinds = [each["type"].rpartition(".")[2] for each in json.loads((folder / MODULES).read_bytes())]
        (pooling,) = (json.loads((folder / name).read_bytes()) for name in pooling_files(folder))
        sentences = json.loads((folder / SENTENCE_CONFIG).read_bytes()) if (folder / SENTENCE_CONFIG).exists() else {}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{origin} has pooling files that cannot be read ({error}). Fetch or save it again.") from None
    modes = [_POOLINGS.get(key, key) for key, chosen in pooling.items() if key.startswith("pooling_mode_") and chosen]
    modes = modes or [pooling.get("pooling_mode", "mean")]
    if set(kinds) - {"Transformer", "Pooling", "Normalize"} or modes not in (["mean"], ["cls"]):
        raise UserError(
            f"{origin} embeds through {', '.join(kinds)} with pooling {modes}, which is not supported. For the "
            "encoder's own vectors, give --pooling."
        )
    return {"pooling": modes[0], "normalize": "Normalize" in kinds}, sentences.get("max_seq_length")
