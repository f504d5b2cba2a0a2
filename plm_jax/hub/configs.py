"""config.json to an `Architecture` and back. Whatever we would not compute exactly is refused."""

from typing import Any

from plm_jax.data.tokenizer import Vocabulary
from plm_jax.errors import UserError
from plm_jax.hub.names import FAMILIES
from plm_jax.models.architecture import STYLES, Architecture

Published = dict[str, Any]

OWN_KEY = "plm_jax"
_SIZES = {
    "vocab_size": "vocab_size",
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "mlp_width": "intermediate_size",
}
# Our field: their key, and transformers' default for it.
_CLASSIC: dict[str, tuple[str, Any]] = {
    "max_positions": ("max_position_embeddings", 512),
    "token_types": ("type_vocab_size", 2),
    "norm_eps": ("layer_norm_eps", 1e-12),
    "dropout": ("hidden_dropout_prob", 0.1),
    "attention_dropout": ("attention_probs_dropout_prob", 0.1),
}
_MODERN: dict[str, tuple[str, Any]] = {
    "max_positions": ("max_position_embeddings", 8192),
    "norm_eps": ("norm_eps", 1e-5),
    "dropout": ("embedding_dropout", 0.0),
    "attention_dropout": ("attention_dropout", 0.0),
    "window": ("local_attention", 128),
    "global_every": ("global_attn_every_n_layers", 3),
    "rope_theta": ("global_rope_theta", 160_000.0),
    "local_rope_theta": ("local_rope_theta", 10_000.0),
}
_ALWAYS: Published = {"tie_word_embeddings": True}
_CLASSIC_FIXED = _ALWAYS | {"hidden_act": "gelu", "position_embedding_type": "absolute", "is_decoder": False}
_MODERN_FIXED = _ALWAYS | {"hidden_activation": "gelu", "classifier_activation": "gelu", "decoder_bias": True}
_MODERN_FIXED |= dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False)
_ROPE_KEYS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_STALE = (
    "_name_or_path",
    "torch_dtype",
    "transformers_version",
    "layer_types",
    "rope_parameters",
    "id2label",
    "label2id",
    "num_labels",
    "_num_labels",
    "problem_type",
    "finetuning_task",
    OWN_KEY,
)
_DISTILBERT_KEYS = {  # in place of BERT's
    "num_hidden_layers": "n_layers",
    "hidden_size": "dim",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
}
_GPT_KEYS = {
    "num_hidden_layers": "n_layer",
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "hidden_dropout_prob": "resid_pdrop",
    "attention_probs_dropout_prob": "attn_pdrop",
}
_BART_KEYS = _DISTILBERT_KEYS | {
    "num_hidden_layers": "encoder_layers",
    "hidden_size": "d_model",
    "num_attention_heads": "encoder_attention_heads",
    "intermediate_size": "encoder_ffn_dim",
    "hidden_act": "activation_function",
}
_BART_OFFSET = 2  # rows before the first position, which its max_position_embeddings does not count
_OTHER_KEYS = {"distilbert": _DISTILBERT_KEYS, "openai-gpt": _GPT_KEYS, "gpt2": _GPT_KEYS, "bart": _BART_KEYS}
_STYLE_OF = {"modernbert": "modern", "electra": "electra", "openai-gpt": "gpt", "gpt2": "gpt2"}
_GPT2_FIXED = {"activation_function": "gelu_new", "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_GPT_FIXED = {"gpt": _ALWAYS | {"afn": "gelu"}, "gpt2": _ALWAYS | _GPT2_FIXED | {"add_cross_attention": False}}


def read_config(config: Published, origin: str) -> Architecture:
    if (kind := config.get("model_type")) not in FAMILIES or "auto_map" in config:
        what = "brings its own code" if "auto_map" in config else f"is a '{kind}' model"
        raise UserError(f"{origin} {what}. The architectures that can be loaded are {', '.join(FAMILIES)}.")
    modern, style = kind == "modernbert", _STYLE_OF.get(kind, "classic")
    if kind in _OTHER_KEYS:
        config = config | {key: config[own] for key, own in _OTHER_KEYS[kind].items() if own in config}
        config["type_vocab_size"] = 0
    if style in _GPT_FIXED:
        config = (
            {"layer_norm_eps": 1e-5}
            | config
            | {"intermediate_size": config.get("n_inner") or 4 * config.get("n_embd", 0)}
        )
    for key, value in (_fixed(style) | (_of_bart(config) if kind == "bart" else {})).items():
        if config.get(key, value) != value:
            raise UserError(f"{origin} has {key}={config[key]!r} in its config.json. Only {value!r} is supported.")
    if missing := [key for key in _SIZES.values() if not isinstance(config.get(key), int)]:
        raise UserError(f"{origin} has no {missing[0]} in its config.json. Fetch or save the model again.")

    config = config | (_older_modern_keys(config, origin) if modern else {})
    fields = {field: config[key] for field, key in _SIZES.items()}
    fields |= {field: config.get(*entry) for field, entry in (_MODERN if modern else _CLASSIC).items()}
    fields |= {"pooler_activation": "relu"} if kind == "distilbert" else {}
    if kind == "electra" and (table := config.get("embedding_size", 128)) != fields["width"]:
        fields["embedding_width"] = table
    fields["mean_pooling"] = config.get("classifier_pooling", "cls") == "mean"
    if "roberta" in kind:  # positions count on from the padding id
        fields["position_offset"] = config.get("pad_token_id", 1) + 1
        fields["max_positions"] -= fields["position_offset"]
    if kind == "bart":
        fields |= {"position_offset": _BART_OFFSET, "norm_eps": 1e-5}
    return Architecture(**STYLES[style] | fields)


def _of_bart(config: Published) -> Published:
    """Its decoder must have its encoder's shape."""
    shape = {own.replace("en", "de", 1): config.get(own) for own in _BART_KEYS.values() if own.startswith("encoder")}
    return shape | {"scale_embedding": False}


def _fixed(style: str) -> Published:
    return _GPT_FIXED.get(style) or (_MODERN_FIXED if style == "modern" else _CLASSIC_FIXED)


def model_type(arch: Architecture, published: Published | None) -> str | None:
    """The family of transformers that computes this network, if there is one."""
    style = arch.style
    if arch.embedding_width and style in ("classic", "electra") and arch.token_types and not arch.position_offset:
        return "electra"
    if (
        arch.embedding_width
        or (style == "modern" and arch.causal)
        or (style == "gpt" and arch.mlp_width != 4 * arch.width)
    ):
        return None
    return published["model_type"] if published else next((k for k, own in _STYLE_OF.items() if own == style), "bert")


def _older_modern_keys(config: Published, origin: str) -> Published:
    """transformers 5 writes lists and mappings where version 4 has single numbers. It still reads the latter."""
    ropes, older = config.get("rope_parameters") or {}, {}
    if config.get("rope_scaling") or any(rope.get("rope_type", "default") != "default" for rope in ropes.values()):
        raise UserError(f"{origin} scales its rotary positions, which is not supported.")
    if types := config.get("layer_types"):
        wide = [layer for layer, kind in enumerate(types) if kind == "full_attention"]
        older["global_attn_every_n_layers"] = every = wide[1] if len(wide) > 1 else len(types)
        if wide != list(range(0, len(types), every)):
            raise UserError(f"{origin} has layer_types other than one global layer in every few, from the first.")
    return older | {key: ropes[kind]["rope_theta"] for kind, key in _ROPE_KEYS.items() if kind in ropes}


def write_config(arch: Architecture, vocabulary: Vocabulary, published: Published | None) -> Published:
    """`published` is the config that the model's first ancestor came with. What we do not use of it passes through."""
    modern = arch.positions == "rotary"
    config = {"model_type": (kind := model_type(arch, published))} | _fixed(arch.style)
    published = published if published and published["model_type"] == kind else None
    config |= {"pad_token_id": vocabulary.pad, "bos_token_id": vocabulary.cls, "eos_token_id": vocabulary.end}
    config |= {key: value for key, value in (published or {}).items() if key not in _STALE}
    config |= {key: getattr(arch, field) for field, key in _SIZES.items()}
    config |= {key: getattr(arch, field) for field, (key, _) in (_MODERN if modern else _CLASSIC).items()}
    config |= {"max_position_embeddings": arch.max_positions + arch.position_offset, "dtype": "float32"}
    if modern:
        config |= {"cls_token_id": vocabulary.cls, "sep_token_id": vocabulary.sep}
        config["classifier_pooling"] = "mean" if arch.mean_pooling else "cls"
        config["local_rope_theta"] = arch.local_rope_theta or arch.rope_theta
        config |= {} if arch.window else {"local_attention": 128, "global_attn_every_n_layers": 1}
    if arch.causal:
        mlp_width = config.pop("intermediate_size")
        config |= {"n_inner": mlp_width} if mlp_width != 4 * arch.width else {}
        config["embd_pdrop"] = arch.dropout
        for key in "pad_token_id", "bos_token_id", "eos_token_id":
            config[key] = published.get(key) if published else config[key]
    config |= {"embedding_size": arch.table_width} if kind == "electra" else {}
    config |= {own: config.pop(key) for key, own in _OTHER_KEYS.get(str(kind), {}).items()}
    if kind == "bart":
        config |= _of_bart(config) | {"max_position_embeddings": arch.max_positions}
    return config
