"""A model as a folder that transformers' Auto classes load; or ELMo in its authors' format."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import safetensors.numpy

from plm_jax.console import say
from plm_jax.errors import UserError
from plm_jax.files import atomically, require_new
from plm_jax.hub.configs import model_type, write_config
from plm_jax.hub.download import WEIGHTS
from plm_jax.hub.elmo import export_elmo
from plm_jax.hub.heads import write_pooling, write_task
from plm_jax.hub.names import FAMILIES
from plm_jax.hub.tokenizers import tokenizer_files
from plm_jax.hub.weights import export_weights
from plm_jax.objective import Objective
from plm_jax.saved import Saved
from plm_jax.tasks.task import Task
from plm_jax.transfer import Weights

_PIPELINES = {
    "MaskedLM": "fill-mask",
    "CausalLM": "text-generation",
    "SequenceClassification": "text-classification",
    "TokenClassification": "token-classification",
    "QuestionAnswering": "question-answering",
}


def export(model: Saved, objective: Objective, seq_len: int, target: Path) -> None:
    require_new(target)
    is_task = isinstance(objective, Task)
    if is_task and model.arch.network != "an encoder":
        raise UserError(
            f"transformers has no class for a task on {model.arch.network} as it is fine-tuned here. Use plm predict."
        )
    if is_task and (objective.settings.speakers or model_type(model.arch, model.published) == "bart"):
        what = "turns and roles" if objective.settings.speakers else "BART's encoder alone"
        raise UserError(f"transformers has no class for a task on {what}. Use plm predict.")
    networks = objective.networks(model.weights())
    if not model.arch.bilm and not model_type(model.arch, model.published):
        raise UserError("transformers has no class for this network. docs/models.md lists those that export.")
    with atomically(target.resolve()) as folder:
        for name, (arch, weights) in networks.items():
            if arch.bilm:
                folder.mkdir()
                export_elmo(weights, arch, folder)
            elif model_type(arch, model.published):
                _write(dataclasses.replace(model, arch=arch), objective, weights, seq_len, folder / name)
            else:
                say(f"transformers has no class for the {name}, so the export leaves that out.")


def _write(model: Saved, objective: Objective, weights: Weights, seq_len: int, folder: Path) -> None:
    config, ending, tokenizing = write_config(model.arch, model.tokenizer.vocabulary, model.published), "", {}
    if isinstance(objective, Task):
        (weights, section), ending = objective.exported(weights), objective.exported_as
        config |= write_task(section, objective.outputs, seq_len) if ending else {}
        tokenizing["model_max_length"] = seq_len
        if objective.needs(objective.settings).words and getattr(model.tokenizer, "is_byte_level", False):
            tokenizing["add_prefix_space"] = True
    tensors, kind = export_weights(weights, FAMILIES[config["model_type"]], model.arch, ending)
    files = tokenizer_files(model.tokenizer, model.arch, tokenizing, of_family=model.published is not None) | {
        "config.json": json.dumps(config | {"architectures": [kind]}, indent=1).encode(),
        "README.md": _card(model, kind, sum(tensor.size for tensor in tensors.values())).encode(),
    }
    if isinstance(objective, Task) and not ending:
        files |= write_pooling(model.pooling()[0] or {"pooling": "mean", "normalize": True}, model.arch.width, seq_len)
    folder.mkdir()
    files[WEIGHTS] = safetensors.numpy.save(tensors, metadata={"format": "pt"})
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def _card(model: Saved, kind: str, parameters: int) -> str:
    """It names no path and quotes no text, since the folder is meant to be shared."""
    arch, stages = model.arch, _stages(model.lineage)
    ending = "CausalLM" if arch.causal else kind.replace("BertForPreTraining", "BertForMaskedLM").partition("For")[2]
    header = ["library_name: transformers", *([f"pipeline_tag: {_PIPELINES[ending]}"] if ending in _PIPELINES else [])]
    header += [f"base_model: {stage['model']}" for stage in stages if "revision" in stage]
    auto = f"AutoModelFor{ending.replace('ConditionalGeneration', 'Seq2SeqLM')}" if ending else "AutoModel"
    history = "\n".join(f"{number}. {_describe(stage)}" for number, stage in enumerate(stages, 1))
    return (
        "---\n" + "\n".join(header) + "\n---\n\n"
        f"# {kind}, {arch.layers} layers of width {arch.width}\n\n"
        f"{parameters:,} parameters, {model.tokenizer.vocabulary.size:,} tokens in the vocabulary, and inputs of up to "
        f"{arch.max_positions:,} tokens. Exported by plm-jax.\n\n"
        f"```python\nfrom transformers import {auto}, AutoTokenizer\n\n"
        f"tokenizer = AutoTokenizer.from_pretrained(FOLDER)\nmodel = {auto}.from_pretrained(FOLDER)\n```\n\n"
        f"## Training\n\n{history}\n"
    )


def _stages(stage: dict[str, Any] | None) -> list[dict[str, Any]]:
    return [*_stages(stage.get("parent")), stage] if stage else []


def _describe(stage: dict[str, Any]) -> str:
    if "run" in stage:
        return f"Trained with plm-jax's `{stage['objective']}` objective, up to step {stage['step']:,}."
    if "revision" in stage:
        return f"Taken from `{stage['model']}` at revision `{stage['revision']}`, whose licence applies."
    return "Taken from a model in Hugging Face's format, whose licence applies."
