"""A published model's tokenizer.json: WordPiece, byte-level BPE, or a converted SentencePiece model."""

import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import tokenizers

from plm_jax.data.segment import is_unspaced
from plm_jax.data.tokenizer import MARKERS, Tokenizer, Tokens, Vocabulary, find_roles
from plm_jax.errors import UserError
from plm_jax.files import fetched

_SENTENCES_AT_ONCE = 1000
_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}
_BYTE_PIECE = re.compile("<0x([0-9A-F]{2})>")

# Byte-level BPE writes a printable byte as itself, and the others, in order, as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {256 + rank: byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class HuggingFaceTokenizer(Tokenizer):
    opening = ""

    def __init__(self, files: Mapping[str, bytes], origin: str = "the tokenizer") -> None:
        super().__init__(files)
        spec = json.loads(files["tokenizer.json"]) | {"truncation": None, "padding": None}
        special = {token["content"]: token["id"] for token in spec["added_tokens"] if token["special"]}
        roles = find_roles(special, origin, "Masked-token models need all of [PAD], [CLS], [SEP] and [MASK].")
        if isinstance(pieces := spec["model"]["vocab"], list):  # Unigram would find its special pieces in text
            spec["model"]["vocab"] = [[piece, -1e4 if piece in special else score] for piece, score in pieces]
        self.is_byte_level = "ByteLevel" in json.dumps([spec["pre_tokenizer"], spec["decoder"]])
        self._backend = tokenizers.Tokenizer.from_str(json.dumps(spec))
        self._backend.encode_special_tokens = True
        self.vocabulary = Vocabulary(
            self._backend.get_vocab_size(),
            **roles,
            unknown=special.get("[UNK]", special.get("<unk>")),
            special=tuple(sorted(special.values())),
            pair_separators=max(1, self._backend.num_special_tokens_to_add(is_pair=True) - 2),
        )
        self._grows_by_pieces = isinstance(pieces, list) and len(pieces) == self.vocabulary.size
        self._backend.post_processor = None  # it would trim the offsets by which sentences are found

    @classmethod
    def read(cls, path: Path) -> Self:
        """Takes tokenizer.json or BERT's vocab.txt, with the tokenizer_config.json beside it if there is one."""
        try:
            beside = path.with_name("tokenizer_config.json")
            config = json.loads(beside.read_bytes()) if beside.exists() else {}
            config.pop("auto_map", None)
            is_list = path.suffix == ".txt"
            spec = json.loads(
                tokenizers.BertWordPieceTokenizer(str(fetched(path))).to_str() if is_list else path.read_bytes()
            )
            if (spec["normalizer"] or {}).get("type") == "BertNormalizer":  # transformers lets the config decide
                spec["normalizer"] |= {ours: config[key] for key, ours in _BERT_OPTIONS.items() if key in config}
            return cls(_as_files(spec, config), str(path))
        except UserError:
            raise
        except Exception as error:  # the library raises plain Exceptions
            raise UserError(f"{path} is not a readable tokenizer ({error!r:.200}). Fetch or save it again.") from None

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        return [np.array(encoding.ids, np.int32) for encoding in encodings]

    def encode_words(self, words: Sequence[str]) -> list[Tokens]:
        return self.encode([f" {word}" for word in words] if self.is_byte_level else words)

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[Tokens, np.ndarray]]:
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [(np.array(each.ids, np.int32), np.array(each.offsets, np.int32).reshape(-1, 2)) for each in encodings]

    def encode_sentences(self, documents: Sequence[list[str]]) -> list[Tokens]:
        """Alone, a sentence that follows no space might be given one, so they are encoded together and cut apart."""
        runs = [run for document in documents for run in itertools.batched(document, _SENTENCES_AT_ONCE)]
        encoded = []
        for run in runs:
            encoding = self._backend.encode("".join(run), add_special_tokens=False)
            ends = np.fromiter((end for _, end in encoding.offsets), np.int64, len(encoding))
            cuts = ends.searchsorted(np.cumsum(list(map(len, run[:-1]))), side="right")
            encoded += np.split(np.array(encoding.ids, np.int32), cuts)
        return encoded

    def encode_between_masks(self, texts: Sequence[str]) -> list[int]:
        """What follows a mask must not be taken for the start of a text, so the library has to see the masks."""
        self._backend.encode_special_tokens = False
        try:
            return self._backend.encode(self.decode([self.vocabulary.mask]).strip().join(texts)).ids
        finally:
            self._backend.encode_special_tokens = True

    def decode_text(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)

    def normalize(self, text: str) -> str:
        normalized = self._backend.normalizer.normalize_str(text) if self._backend.normalizer else text
        return normalized.replace(" ", "") if any(map(is_unspaced, text)) else normalized  # BERT spaces Chinese out

    def clashes(self, word: str) -> bool:
        return self._backend.token_to_id(self._as_piece(word)) is not None

    def _as_piece(self, word: str) -> str:
        return f"▁{word}" if self._grows_by_pieces and not is_unspaced(word) else word

    def with_words(self, words: Sequence[str]) -> Self:
        spec = json.loads(self.files["tokenizer.json"])
        if self._grows_by_pieces:  # each is just likelier than its old pieces together, so nothing else changes
            pieces = spec["model"]["vocab"]
            for word, ids in zip(words, self.pieces_within_text(words), strict=True):
                pieces.append([self._as_piece(word), sum(pieces[index][1] for index in ids) + 1e-3])
        else:
            grown = tokenizers.Tokenizer.from_str(json.dumps(spec))
            spaced = [(word, not any(map(is_unspaced, word))) for word in words]
            grown.add_tokens([tokenizers.AddedToken(word, single_word=space, lstrip=space) for word, space in spaced])
            spec = json.loads(grown.to_str())
        return self._grown(spec)

    def with_markers(self) -> Self:
        grown = tokenizers.Tokenizer.from_str(self.files["tokenizer.json"].decode())
        grown.add_special_tokens(list(MARKERS.values()))
        return self._grown(json.loads(grown.to_str()))

    def _grown(self, spec: dict[str, Any]) -> Self:
        config = json.loads(self.files["tokenizer_config.json"])
        config.pop("added_tokens_decoder", None)  # transformers would prefer this older list
        return type(self)(_as_files(spec, config))

    @functools.cached_property
    def surfaces(self) -> list[bytes]:
        added = self._backend.get_added_tokens_decoder()

        def surface(index: int) -> bytes:
            piece = self._backend.id_to_token(index) or ""
            if index in added:
                return (" " * added[index].lstrip + piece).encode()
            if self.is_byte_level:
                return piece.translate(_BYTE_OF).encode("latin-1", errors="replace")
            if isinstance(self._backend.model, tokenizers.models.WordPiece):
                return (piece[2:] if piece.startswith("##") else " " * (not is_unspaced(piece)) + piece).encode()
            if suffix := getattr(self._backend.model, "end_of_word_suffix", None):
                return piece.replace(suffix, " ").encode()
            byte = _BYTE_PIECE.fullmatch(piece)
            return bytes.fromhex(byte[1]) if byte else piece.replace("▁", " ").encode()

        return [surface(index) for index in range(self.vocabulary.size)]


def _as_files(spec: dict[str, Any], config: dict[str, Any]) -> dict[str, bytes]:
    contents = {"tokenizer.json": spec, "tokenizer_config.json": config}
    return {name: json.dumps(content, ensure_ascii=False).encode() for name, content in contents.items()}
