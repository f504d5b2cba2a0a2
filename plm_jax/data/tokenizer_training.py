"""Training a lossless SentencePiece model: BPE with byte fallback, the one kind that exports exactly."""

import io
import re
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any

import joblib
import sentencepiece

from plm_jax.data.segment import MAX_SENTENCE
from plm_jax.data.sentencepiece_tokenizer import ModelProto, SentencePieceTokenizer
from plm_jax.errors import UserError
from plm_jax.settings import TokenizerSettings

_SPECIAL: dict[str, Any] = {
    **{"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3, "control_symbols": ["[MASK]"]},
    **{"pad_piece": "[PAD]", "unk_piece": "[UNK]", "bos_piece": "[CLS]", "eos_piece": "[SEP]"},
}
_ACCENTS = re.compile("[\u0300-\u036f]")  # not all combining marks: in Hindi and Thai those are vowels


def train_tokenizer(sentences: Iterator[str], settings: TokenizerSettings) -> SentencePieceTokenizer:
    model = io.BytesIO()
    sentencepiece.set_min_log_level(2)
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=sentences,
            model_writer=model,
            model_type="bpe",
            vocab_size=settings.vocab_size,
            hard_vocab_limit=False,  # a small corpus gets a smaller vocabulary
            byte_fallback=True,
            max_sentence_length=4 * MAX_SENTENCE,
            num_threads=joblib.cpu_count(),
            minloglevel=2,
            **_SPECIAL,
            **_normalization(settings),
        )
    except (RuntimeError, ValueError) as error:
        if not (needed := re.search(r"required_chars\. \d+ vs (\d+)", str(error))):
            raise
        raise UserError(
            f"tokenizer.vocab_size={settings.vocab_size} is too small: the text's common characters alone take "
            f"{needed[1]} pieces. Raise it."
        ) from None
    trained = ModelProto.FromString(model.getvalue())
    trained.trainer_spec.ClearField("num_threads")  # it would make one tokenizer differ between machines
    return SentencePieceTokenizer.of(trained)


def _normalization(settings: TokenizerSettings) -> dict[str, Any]:
    """The rules go inside the model, so it treats text alike in any program that loads it."""
    if not (settings.lowercase or settings.strip_accents or settings.fold_compatible):
        return {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}

    def normalize(text: str) -> str:
        text = unicodedata.normalize("NFKC", text) if settings.fold_compatible else text
        text = text.lower() if settings.lowercase else text
        if settings.strip_accents and _ACCENTS.search(parts := unicodedata.normalize("NFD", text)):
            text = unicodedata.normalize("NFC", _ACCENTS.sub("", parts))
        return text

    rules = [(old, new) for old in map(chr, range(1, sys.maxunicode)) if (new := normalize(old)) != old]
    flags: dict[str, Any] = {"add_dummy_prefix": True, "escape_whitespaces": True, "remove_extra_whitespaces": False}
    return {"normalizer": sentencepiece.SentencePieceNormalizer(norm_map=rules, **flags)}
