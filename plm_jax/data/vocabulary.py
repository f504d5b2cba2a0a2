"""Adding a domain's words to a tokenizer."""

from pathlib import Path

from plm_jax.console import say
from plm_jax.data.lines import read_lines
from plm_jax.data.segment import is_unspaced
from plm_jax.data.tokenizer import Tokenizer, Tokens
from plm_jax.errors import UserError


def add_words(tokenizer: Tokenizer, path: Path) -> tuple[Tokenizer, list[Tokens]]:
    """Takes a file with a word on each line. Returns the grown tokenizer, and the old pieces of each new id."""
    if not path.is_file():
        raise UserError(f"{path}: no such file. tokenizer.add_words takes a file with a word on each line.")
    listed = dict.fromkeys(filter(None, (tokenizer.normalize(line.strip()) for line in read_lines(path, "utf-8"))))
    # Each word is encoded after a full stop, to get the pieces that it has within a text.
    stop, *encoded = tokenizer.encode([".", *(f".{word}" if is_unspaced(word) else f". {word}" for word in listed)])
    new = {
        word: pieces
        for word, pieces in zip(listed, (ids[len(stop) :] for ids in encoded), strict=True)
        if (len(pieces) > 1 or pieces.tolist() == [tokenizer.vocabulary.unknown]) and not tokenizer.has_piece(word)
    }
    say(f"Adding {len(new):,} of the {len(listed):,} words in {path}; any others are in the vocabulary already.")
    return tokenizer.with_words(list(new)), list(new.values())
