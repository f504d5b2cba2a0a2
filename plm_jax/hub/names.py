"""One table of weight names for each family. Import and export both read it."""

import dataclasses
from collections.abc import Iterator

from plm_jax.models.architecture import Architecture

_LAYER = "backbone/transformer/layer_{n}/"
_CLASSIC = {
    "backbone/embeddings/words": "{root}embeddings.word_embeddings",
    "backbone/embeddings/positions": "{root}embeddings.position_embeddings",
    "backbone/embeddings/types": "{root}embeddings.token_type_embeddings",
    "backbone/embeddings/norm": "{root}embeddings.LayerNorm",
    _LAYER + "attention/query": "{root}encoder.layer.{n}.attention.self.query",
    _LAYER + "attention/key": "{root}encoder.layer.{n}.attention.self.key",
    _LAYER + "attention/value": "{root}encoder.layer.{n}.attention.self.value",
    _LAYER + "attention/out": "{root}encoder.layer.{n}.attention.output.dense",
    _LAYER + "attention_norm": "{root}encoder.layer.{n}.attention.output.LayerNorm",
    _LAYER + "mlp/up": "{root}encoder.layer.{n}.intermediate.dense",
    _LAYER + "mlp/down": "{root}encoder.layer.{n}.output.dense",
    _LAYER + "mlp_norm": "{root}encoder.layer.{n}.output.LayerNorm",
    "pooler": "{root}pooler.dense",
}
_BERT = _CLASSIC | {
    "token_head": "cls.predictions",
    "token_head/dense": "cls.predictions.transform.dense",
    "token_head/norm": "cls.predictions.transform.LayerNorm",
    "next_sentence_head": "cls.seq_relationship",
}
_ROBERTA = _CLASSIC | {
    "token_head": "lm_head",
    "token_head/dense": "lm_head.dense",
    "token_head/norm": "lm_head.layer_norm",
}
_MODERNBERT = {  # modules of ours that share a name are stacked there, in this order
    "backbone/embeddings/words": "{root}embeddings.tok_embeddings",
    "backbone/embeddings/norm": "{root}embeddings.norm",
    _LAYER + "attention_norm": "{root}layers.{n}.attn_norm",
    _LAYER + "attention/query": "{root}layers.{n}.attn.Wqkv",
    _LAYER + "attention/key": "{root}layers.{n}.attn.Wqkv",
    _LAYER + "attention/value": "{root}layers.{n}.attn.Wqkv",
    _LAYER + "attention/out": "{root}layers.{n}.attn.Wo",
    _LAYER + "mlp_norm": "{root}layers.{n}.mlp_norm",
    _LAYER + "mlp/up": "{root}layers.{n}.mlp.Wi",
    _LAYER + "mlp/gate": "{root}layers.{n}.mlp.Wi",
    _LAYER + "mlp/down": "{root}layers.{n}.mlp.Wo",
    "backbone/transformer/final_norm": "{root}final_norm",
    "token_head": "decoder",
    "token_head/dense": "head.dense",
    "token_head/norm": "head.norm",
}
_DISTILBERT = {
    "backbone/embeddings/words": "{root}embeddings.word_embeddings",
    "backbone/embeddings/positions": "{root}embeddings.position_embeddings",
    "backbone/embeddings/norm": "{root}embeddings.LayerNorm",
    _LAYER + "attention/query": "{root}transformer.layer.{n}.attention.q_lin",
    _LAYER + "attention/key": "{root}transformer.layer.{n}.attention.k_lin",
    _LAYER + "attention/value": "{root}transformer.layer.{n}.attention.v_lin",
    _LAYER + "attention/out": "{root}transformer.layer.{n}.attention.out_lin",
    _LAYER + "attention_norm": "{root}transformer.layer.{n}.sa_layer_norm",
    _LAYER + "mlp/up": "{root}transformer.layer.{n}.ffn.lin1",
    _LAYER + "mlp/down": "{root}transformer.layer.{n}.ffn.lin2",
    _LAYER + "mlp_norm": "{root}transformer.layer.{n}.output_layer_norm",
    "token_head": "vocab_projector",
    "token_head/dense": "vocab_transform",
    "token_head/norm": "vocab_layer_norm",
}
_ELECTRA = {own: theirs for own, theirs in _CLASSIC.items() if own != "pooler"} | {
    "backbone/embedding_projection": "{root}embeddings_project",
    "token_head": "generator_lm_head",
    "token_head/dense": "generator_predictions.dense",
    "token_head/norm": "generator_predictions.LayerNorm",
    "discriminator_head/dense": "discriminator_predictions.dense",
    "discriminator_head/out": "discriminator_predictions.dense_prediction",
}
_GPT = {
    "backbone/embeddings/words": "{root}tokens_embed",
    "backbone/embeddings/positions": "{root}positions_embed",
    **{_LAYER + f"attention/{own}": "{root}h.{n}.attn.c_attn" for own in ("query", "key", "value")},
    _LAYER + "attention/out": "{root}h.{n}.attn.c_proj",
    _LAYER + "attention_norm": "{root}h.{n}.ln_1",
    _LAYER + "mlp/up": "{root}h.{n}.mlp.c_fc",
    _LAYER + "mlp/down": "{root}h.{n}.mlp.c_proj",
    _LAYER + "mlp_norm": "{root}h.{n}.ln_2",
}
_GPT2 = _GPT | {
    "backbone/embeddings/words": "{root}wte",
    "backbone/embeddings/positions": "{root}wpe",
    "backbone/transformer/final_norm": "{root}ln_f",
}
_BART_ATTENTION = {"query": "q_proj", "key": "k_proj", "value": "v_proj", "out": "out_proj"}


def _bart(own: str, theirs: str, attentions: dict[str, str]) -> dict[str, str]:
    inner = {"mlp/up": "fc1", "mlp/down": "fc2", "mlp_norm": "final_layer_norm"}
    for name, their_name in attentions.items():
        inner |= {f"{name}/{part}": f"{their_name}.{other}" for part, other in _BART_ATTENTION.items()}
        inner[f"{name}_norm"] = f"{their_name}_layer_norm"
    names = {f"transformer/layer_{{n}}/{name}": f"layers.{{n}}.{their_name}" for name, their_name in inner.items()}
    names |= {"embeddings/positions": "embed_positions", "embeddings/norm": "layernorm_embedding"}
    return {f"{own}/{name}": f"{{root}}{theirs}.{their_name}" for name, their_name in names.items()}


_BART = {"backbone/embeddings/words": "{root}shared"} | _bart("backbone", "encoder", {"attention": "self_attn"})
_BART |= _bart("decoder", "decoder", {"attention": "self_attn", "cross": "encoder_attn"})
# A task's output layer is `classifier`. These are the other names, by how the class's name ends; "" is any task.
_BERT_TASKS = {"ForQuestionAnswering": {"classifier": "qa_outputs"}}
_ROBERTA_TASKS = _BERT_TASKS | {
    "ForSequenceClassification": {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}
}
_ELECTRA_TASKS = _ROBERTA_TASKS | {"ForMultipleChoice": {"pooler": "sequence_summary.summary"}}
_DISTILBERT_TASKS = _BERT_TASKS | {"": {"pooler": "pre_classifier"}}
_MODERNBERT_TASKS = {"": {"transform/dense": "head.dense", "transform/norm": "head.norm"}}
_LEAVES = {"kernel": "weight", "embedding": "weight", "scale": "weight", "bias": "bias"}


@dataclasses.dataclass(frozen=True)
class Family:
    classes: str  # how transformers' class names begin
    root: str  # before the encoder's names in a model that has a head
    modules: dict[str, str]
    tasks: dict[str, dict[str, str]]
    inputs_first: bool = False  # in its matrices, as in ours; PyTorch's own layers have outputs first

    def for_task(self, ending: str) -> "Family":
        encoder = {own: theirs for own, theirs in self.modules.items() if own.startswith(("backbone", "pooler"))}
        head = {"classifier": "classifier"} | self.tasks.get("", {}) | self.tasks.get(ending, {})
        return dataclasses.replace(self, modules=encoder | head)

    def tensors(self, arch: Architecture, ours: list[str], root: str) -> dict[str, list[str]]:
        """For each of their tensors, the parameters among `ours` that it holds."""
        tensors: dict[str, list[str]] = {}
        known = set(ours)
        for own, theirs in self._names(arch.layers, root):
            if own in known:
                tensors.setdefault(theirs, []).append(own)
        return tensors

    def _names(self, layers: int, root: str) -> Iterator[tuple[str, str]]:
        for own, theirs in self.modules.items():
            for layer in range(layers if "{n}" in own else 1):
                for own_leaf, their_leaf in _LEAVES.items():
                    yield f"{own.format(n=layer)}/{own_leaf}", f"{theirs.format(n=layer, root=root)}.{their_leaf}"


FAMILIES = {
    "bert": Family("Bert", "bert.", _BERT, _BERT_TASKS),
    "roberta": Family("Roberta", "roberta.", _ROBERTA, _ROBERTA_TASKS),
    "xlm-roberta": Family("XLMRoberta", "roberta.", _ROBERTA, _ROBERTA_TASKS),
    "modernbert": Family("ModernBert", "model.", _MODERNBERT, _MODERNBERT_TASKS),
    "distilbert": Family("DistilBert", "distilbert.", _DISTILBERT, _DISTILBERT_TASKS),
    "electra": Family("Electra", "electra.", _ELECTRA, _ELECTRA_TASKS),
    "bart": Family("Bart", "model.", _BART, {}),
    "openai-gpt": Family("OpenAIGPT", "transformer.", _GPT, {}, inputs_first=True),
    "gpt2": Family("GPT2", "transformer.", _GPT2, {}, inputs_first=True),
}
