"""What the engine needs of a tokenizer. Special tokens enter by id only, so text that spells one stays text."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import xxhash
from jaxtyping import Int

from plm_jax.data.segment import is_unspaced
from plm_jax.errors import UserError
from plm_jax.files import write_bytes

Tokens = Int[np.ndarray, " tokens"]

FILE_NAMES = "tokenizer.json", "tokenizer.model", "tokenizer.words", "tokenizer_config.json"  # that `save` may write
SPELLINGS = {
    "pad": ("[PAD]", "<pad>"),
    "cls": ("[CLS]", "<cls>", "<s>"),
    "sep": ("[SEP]", "<sep>", "</s>"),
    "mask": ("[MASK]", "<mask>"),
}
MARKERS = {"cls": "<|start|>", "delimiter": "<|delimiter|>", "sep": "<|extract|>"}  # that GPT gains for a task


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """What a network needs to know of a tokenizer."""

    size: int
    pad: int
    cls: int
    sep: int
    mask: int
    unknown: int | None
    special: tuple[int, ...]  # never a target and never a substitute
    pair_separators: int = 1  # between the two texts of a pair; RoBERTa has two
    delimiter: int | None = None  # between the two texts of a pair, if that is not `sep`
    spelled: bool = False  # whether its tokens are whole words, which a network reads by their characters
    end: int | None = None  # of a document, for a decoder; the first GPT has no such token


class Tokenizer(abc.ABC):
    """It is made from, and saved as, the bytes of its files."""

    opening: ClassVar[str]  # what stands before a text's first word
    vocabulary: Vocabulary

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(sorted(files.items()))
        self.digest = xxhash.xxh3_64_hexdigest(b"".join(self.files.values()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (type(self), tuple(self.files.items()))

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            write_bytes(folder / name, content)

    @abc.abstractmethod
    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Encodes stretches of running text. One that begins with a space begins a word."""

    def encode_texts(self, texts: Sequence[str]) -> list[Tokens]:
        """Each as a whole text."""
        return self.encode([text and self.opening + text for text in texts])

    def encode_words(self, words: Sequence[str]) -> list[Tokens]:
        """Each as a word of a sentence that is already split."""
        return self.encode_texts(words)

    @abc.abstractmethod
    def encode_with_offsets(self, texts: Sequence[str]) -> list[tuple[Tokens, Int[np.ndarray, "tokens 2"]]]:
        """Whole texts, and the range of characters that each token comes from. It may begin with a space."""

    def encode_sentences(self, documents: Sequence[list[str]]) -> list[Tokens]:
        """The tokens of each sentence, as they would be if its document were encoded whole."""
        return self.encode(list(self._opened(documents)))

    def _opened(self, documents: Sequence[list[str]]) -> Iterator[str]:
        for first, *others in documents:
            yield self.opening + first
            yield from others

    def encode_between_masks(self, texts: Sequence[str]) -> list[int]:
        """One text, given as its stretches, with a mask token between each and the next."""
        first, *others = self.encode([self.opening + texts[0] if texts[0] else "", *texts[1:]])
        return [*first.tolist(), *(index for part in others for index in (self.vocabulary.mask, *part.tolist()))]

    def pieces_within_text(self, words: Sequence[str]) -> list[Tokens]:
        """Each word's tokens when it does not open a text."""
        stop, *encoded = self.encode([".", *(f".{word}" if is_unspaced(word) else f". {word}" for word in words)])
        return [ids[len(stop) :] for ids in encoded]

    @abc.abstractmethod
    def with_words(self, words: Sequence[str]) -> "Tokenizer":
        """A tokenizer with the same ids, and then one more for each of `words`, in order."""

    def with_markers(self) -> "Tokenizer":
        """The same ids, and then the special tokens `MARKERS`."""
        raise NotImplementedError

    @property
    def predicted(self) -> Any:
        """An index of the ids that a language model predicts."""
        return slice(None)

    @abc.abstractmethod
    def clashes(self, word: str) -> bool:
        """Whether adding the word would take the place of a piece that is there."""

    @abc.abstractmethod
    def normalize(self, text: str) -> str: ...

    @property
    @abc.abstractmethod
    def surfaces(self) -> list[bytes]:
        """The UTF-8 bytes that each id stands for."""

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.surfaces[index] for index in ids).decode(errors="replace")

    def decode_text(self, ids: Sequence[int]) -> str:
        """Undoes `encode_texts`."""
        return self.decode(ids).removeprefix(self.opening)


def find_roles(ids: Mapping[str, int], origin: str, remedy: str) -> dict[str, Any]:
    """`ids` are those of the special tokens. A published GPT has just one, which then has every role."""
    roles: dict[str, Any] = {}
    own = [name for name in ids if name not in MARKERS.values()]
    lone = own if own in (["<|endoftext|>"], ["<unk>"]) else []
    for role, spellings in SPELLINGS.items():
        if not (found := [ids[spelling] for spelling in (*spellings, *lone) if spelling in ids]):
            raise UserError(f"{origin} has no {' or '.join(spellings)} piece. {remedy}")
        roles[role] = found[0]
    roles["end"] = None if lone == ["<unk>"] else roles["sep"]
    return roles | {role: ids[marker] for role, marker in MARKERS.items() if marker in ids}


def load_tokenizer(path: Path) -> Tokenizer:
    """Takes a tokenizer.json or SentencePiece file, or a folder with one: a run, a token store or a published model."""
    from plm_jax.data import word_tokenizer
    from plm_jax.data.huggingface_tokenizer import HuggingFaceTokenizer
    from plm_jax.data.sentencepiece_tokenizer import SentencePieceTokenizer

    names = "tokenizer.json", "tokenizer.model", word_tokenizer.FILE, "vocab.txt"
    file = next((path / name for name in names if (path / name).is_file()), path)
    if not file.is_file():
        raise UserError(f"{path} is neither a tokenizer nor a folder with one of {', '.join(names)}.")
    if file.suffix in (".words", ".txt") and (content := file.read_bytes()).decode("utf-8-sig", "replace").split(
        maxsplit=3
    )[:3] == [*word_tokenizer.MARKS]:
        return word_tokenizer.WordTokenizer({word_tokenizer.FILE: content})
    if file.suffix in (".json", ".txt"):
        return HuggingFaceTokenizer.read(file)
    return SentencePieceTokenizer({"tokenizer.model": file.read_bytes()}, str(file))


@functools.lru_cache(maxsize=1)
def _shared(kind: Any, files: tuple[tuple[str, bytes], ...]) -> Tokenizer:
    """A worker process gets the tokenizer with each job, and loads it once."""
    return kind(dict(files))
