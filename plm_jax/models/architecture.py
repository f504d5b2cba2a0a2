"""The shape of a transformer, with nothing left to derive."""

import dataclasses
from typing import Any, Literal, Self

from plm_jax.errors import UserError
from plm_jax.settings import ModelSettings

_SIZES: dict[Any, tuple[int, int]] = {  # layers and width, after Turc et al. 2019 and Devlin et al. 2019
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "medium": (8, 512),
    "base": (12, 768),
    "large": (24, 1024),
}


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
    positions: Literal["learned", "rotary"]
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
    pooler_activation: Literal["tanh", "relu"] = "tanh"  # of a classic encoder's text vector
    mean_pooling: bool = True  # a modern encoder's text vector is its tokens' mean, or else its first

    @staticmethod
    def style(name: str) -> dict[str, Any]:
        if name == "modern":
            return {"pre_norm": True, "positions": "rotary", "gated": True, "bias": False, "token_types": 0}
        return {"pre_norm": False, "positions": "learned", "gated": False, "bias": True, "token_types": 2}

    @classmethod
    def of(cls, model: ModelSettings, vocab_size: int, seq_len: int) -> Self:
        modern = model.style == "modern"
        layers, width = _SIZES[model.size or "base"]
        width = model.width or width
        heads = model.heads or max(1, width // 64)
        if width % (heads * (2 if modern else 1)):
            need = "an even number" if modern else "a whole number"
            raise UserError(f"model.width / model.heads must be {need}, and {width} / {heads} is not.")
        if not modern and (model.window or model.rope_theta):
            raise UserError("model.window and model.rope_theta need model.style=modern. Set them to null.")
        # A gated MLP has three matrices, so 8/3 of the width costs what a plain one of 4 does.
        mlp_width = 64 * max(1, round(width * 8 / 3 / 64)) if modern else 4 * width
        return cls(
            vocab_size=vocab_size,
            layers=model.layers or layers,
            width=width,
            heads=heads,
            mlp_width=model.mlp_width or mlp_width,
            max_positions=model.max_positions or max(512, seq_len),
            norm_eps=model.norm_eps,
            rope_theta=model.rope_theta or cls.rope_theta,
            window=model.window,
            dropout=0,
            attention_dropout=0,
            **cls.style(model.style),
        ).with_dropout(model)

    def settings(self) -> ModelSettings:
        """The `model` section that describes it."""
        modern = self.positions == "rotary"
        values = {name: value for name, value in vars(self).items() if name in ModelSettings.model_fields}
        return ModelSettings(
            **values | {"rope_theta": self.rope_theta if modern else None},
            style="modern" if modern else "classic",
            size=next((name for name, size in _SIZES.items() if size == (self.layers, self.width)), None),
        )

    def with_dropout(self, model: ModelSettings) -> Self:
        attention = model.dropout if model.attention_dropout is None else model.attention_dropout
        return dataclasses.replace(self, dropout=model.dropout, attention_dropout=attention)

    def check_length(self, seq_len: int) -> None:
        """JAX clamps an index beyond a table without a word, so this is checked before the first step."""
        if self.positions == "learned" and seq_len > self.max_positions:
            raise UserError(f"seq_len is {seq_len}, but the model has {self.max_positions} positions. Lower seq_len.")

    @property
    def layer_weights(self) -> int:
        """In the matrices of all layers."""
        return self.layers * self.width * (4 * self.width + (2 + self.gated) * self.mlp_width)

    @property
    def parameters(self) -> int:
        """Of the encoder."""
        rows = (
            self.vocab_size
            + self.token_types
            + (self.position_offset + self.max_positions) * (self.positions == "learned")
        )
        norms = (2 * self.layers + 1) * self.width * (1 + self.bias)
        biases = self.layers * (5 * self.width + (1 + self.gated) * self.mlp_width) * self.bias
        return rows * self.width + self.layer_weights + norms + biases

    def reach(self, layer: int) -> int | None:
        """How far to each side a layer attends; None for the whole document."""
        return None if self.window is None or layer % self.global_every == 0 else self.window // 2
