"""The shape of a network, with nothing left to derive."""

import dataclasses
from typing import Any, Literal, Self

from plm_jax.data.word_tokenizer import CHARACTERS, WORD_LENGTH
from plm_jax.errors import UserError
from plm_jax.settings import ModelSettings

Network = Literal["an encoder", "a decoder", "a biLM"]

SIZES: dict[Any, tuple[int, int]] = {  # layers and width, after Turc et al. 2019 and Devlin et al. 2019
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
_CLASSIC: dict[str, Any] = {"pre_norm": False, "positions": "learned", "gated": False, "bias": True, "token_types": 2}
_GPT = _CLASSIC | {"token_types": 0, "causal": True, "embedding_norm": False, "tanh_gelu": True}
STYLES: dict[str, dict[str, Any]] = {  # each before the styles that it refines
    "elmo": _CLASSIC | {"positions": "order", "token_types": 0},
    "gpt2": _GPT | {"pre_norm": True},
    "gpt": _GPT,
    "modern": {"pre_norm": True, "positions": "rotary", "gated": True, "bias": False, "token_types": 0},
    "electra": _CLASSIC | {"pooler_activation": "gelu"},
    "classic": _CLASSIC,
}
_FILTERS = (1, 32), (2, 32), (3, 64), (4, 128), (5, 256), (6, 512), (7, 1024)  # ELMo's, at a width of 1024


@dataclasses.dataclass(frozen=True)
class BiLmShape:
    """What ELMo has beyond `layers`, `width` (of both directions together) and `mlp_width` (of a cell)."""

    filters: tuple[tuple[int, int], ...]  # characters seen, and how many such
    highways: int = 2
    character_width: int = 16
    activation: Literal["relu", "tanh"] = "relu"
    skip: bool = True
    cell_clip: float | None = 3
    output_clip: float | None = 3

    @property
    def features(self) -> int:
        return sum(count for _, count in self.filters)


@dataclasses.dataclass(frozen=True)
class Architecture:
    vocab_size: int
    layers: int
    width: int
    heads: int
    mlp_width: int
    max_positions: int
    token_types: int
    pre_norm: bool
    positions: Literal["learned", "rotary", "order"]
    gated: bool
    bias: bool
    norm_eps: float
    dropout: float
    attention_dropout: float
    rope_theta: float = 10_000.0
    local_rope_theta: float | None = None  # for the layers that have a window, if it differs
    position_offset: int = 0  # the row of the position table that the first token takes
    window: int | None = None
    global_every: int = 3
    pooler_activation: Literal["tanh", "relu", "gelu"] = "tanh"  # of a classic encoder's text vector
    mean_pooling: bool = True  # a modern encoder's text vector is its tokens' mean, or else its first
    causal: bool = False
    embedding_width: int | None = None  # if it is not `width`
    embedding_norm: bool = True
    tanh_gelu: bool = False
    bilm: BiLmShape | None = None

    @classmethod
    def of(cls, model: ModelSettings, vocab_size: int, seq_len: int) -> Self:
        modern, elmo = model.style == "modern", model.style == "elmo"
        layers, width = SIZES[model.size or "base"]
        width = model.width or width
        heads = 1 if elmo else model.heads or max(1, width // 64)
        if width % (heads * (2 if modern or elmo else 1)):
            need = "an even number" if modern or elmo else "a whole number"
            raise UserError(f"model.width / model.heads must be {need}, and {width} / {heads} is not.")
        if not modern and (model.window or model.rope_theta or model.causal):
            raise UserError(
                "model.window, model.rope_theta and model.causal need model.style=modern. Set them to null."
            )
        if elmo and model.embedding_width:
            raise UserError("ELMo has no table of word vectors. Leave out model.embedding_width.")
        # A gated MLP has three matrices, so 8/3 of the width costs what a plain one of 4 does.
        mlp_width = 64 * max(1, round(width * 8 / 3 / 64)) if modern else 4 * width
        filters = tuple((size, max(1, count * width // 1024)) for size, count in _FILTERS)
        # Of transformers' encoders only ELECTRA projects its embeddings, so such a one takes its head too.
        style = "electra" if model.style == "classic" and model.embedding_width not in (None, width) else model.style
        layout: dict[str, Any] = STYLES[style] | ({"causal": True} if model.causal else {})
        return cls(
            vocab_size=vocab_size,
            layers=model.layers or (2 if elmo else layers),
            width=width,
            heads=heads,
            mlp_width=model.mlp_width or mlp_width,
            max_positions=model.max_positions or max(512, seq_len),
            norm_eps=model.norm_eps,
            rope_theta=model.rope_theta or cls.rope_theta,
            window=model.window,
            dropout=0,
            attention_dropout=0,
            embedding_width=None if model.embedding_width == width else model.embedding_width,
            bilm=BiLmShape(filters) if elmo else None,
            **layout,
        ).with_dropout(model)

    @classmethod
    def from_record(cls, values: dict[str, Any]) -> Self:
        if bilm := values.get("bilm"):
            values = values | {"bilm": BiLmShape(**bilm | {"filters": tuple(map(tuple, bilm["filters"]))})}
        return cls(**values)

    @property
    def style(self) -> Any:
        def fits(own: dict[str, Any]) -> bool:
            return all(getattr(self, name) == value for name, value in own.items() if name != "token_types")

        return next(name for name, own in STYLES.items() if fits(own))

    @property
    def network(self) -> Network:
        return "a biLM" if self.bilm else "a decoder" if self.causal else "an encoder"

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width

    def settings(self) -> ModelSettings:
        """The `model` section that describes it."""
        values = {name: value for name, value in vars(self).items() if name in ModelSettings.model_fields}
        return ModelSettings(
            **values | ({} if self.style == "modern" else {"rope_theta": None, "causal": None}),
            style=self.style,
            size=next((name for name, size in SIZES.items() if size == (self.layers, self.width)), None),
        )

    def with_dropout(self, model: ModelSettings) -> Self:
        attention = model.dropout if model.attention_dropout is None else model.attention_dropout
        return dataclasses.replace(self, dropout=model.dropout, attention_dropout=attention)

    def decoder(self) -> Self:
        """The one that goes with this encoder, as in BART."""
        return dataclasses.replace(self, causal=True, token_types=0, window=None)

    def check_length(self, seq_len: int) -> None:
        """JAX clamps an index beyond a table without a word, so this is checked before the first step."""
        if self.positions == "learned" and seq_len > self.max_positions:
            raise UserError(f"seq_len is {seq_len}, but the model has {self.max_positions} positions. Lower seq_len.")

    @property
    def layer_weights(self) -> int:
        """In the matrices that every token passes through."""
        if bilm := self.bilm:
            half, features = self.width // 2, bilm.features
            words = features * (2 * bilm.highways * features + half * (features != half))
            return words + 2 * self.layers * 9 * half * self.mlp_width
        projection = (self.embedding_width or 0) * self.width
        return projection + self.layers * self.width * (4 * self.width + (2 + self.gated) * self.mlp_width)

    @property
    def parameters(self) -> int:
        """Of the backbone."""
        if bilm := self.bilm:
            half, features = self.width // 2, bilm.features
            characters = bilm.character_width * (CHARACTERS + sum(size * count for size, count in bilm.filters))
            biases = (1 + 2 * bilm.highways) * features + half * (features != half) + 8 * self.layers * self.mlp_width
            return characters + self.layer_weights + biases
        positions = (self.position_offset + self.max_positions) * (self.positions == "learned")
        tables = (self.vocab_size + self.token_types + positions) * self.table_width
        norms = self.table_width if self.embedding_norm else self.width * self.pre_norm
        norms = (norms + 2 * self.layers * self.width) * (1 + self.bias)
        biases = self.layers * (5 * self.width + (1 + self.gated) * self.mlp_width) + self.width * bool(
            self.embedding_width
        )
        return tables + self.layer_weights + norms + biases * self.bias

    def flops(self, row_tokens: int) -> float:
        """For each token, forward and backward, counted in the usual way: products of matrices, and nothing twice."""
        if bilm := self.bilm:
            windows = sum((WORD_LENGTH + 1 - size) * size * count for size, count in bilm.filters)
            return 6 * (self.layer_weights + windows * bilm.character_width)
        return 6 * self.layer_weights + 12 * self.layers * row_tokens * self.width

    def reach(self, layer: int) -> int | None:
        """How far to each side a layer attends; None for the whole document."""
        return None if self.window is None or layer % self.global_every == 0 else self.window // 2
