"""Adding a domain's words to a tokenizer."""

from pathlib import Path

from plm_jax.console import say
from plm_jax.data.lines import read_lines
from plm_jax.data.tokenizer import Tokenizer, Tokens
from plm_jax.errors import UserError


def add_words(tokenizer: Tokenizer, path: Path) -> tuple[Tokenizer, list[Tokens]]:
    """Takes a file with a word on each line. Returns the grown tokenizer, and the old pieces of each new id."""
    if not path.is_file():
        raise UserError(f"{path}: no such file. tokenizer.add_words takes a file with a word on each line.")
    listed = list(
        dict.fromkeys(filter(None, (tokenizer.normalize(line.strip()) for line in read_lines(path, "utf-8"))))
    )
    lacking = {
        word: pieces
        for word, pieces in zip(listed, tokenizer.pieces_within_text(listed), strict=True)
        if len(pieces) > 1 or pieces.tolist() == [tokenizer.vocabulary.unknown]
    }
    # A trial shows which words this kind of tokenizer would never produce, such as a phrase in a Unigram model.
    tried = [word for word in lacking if not tokenizer.clashes(word)]
    trial = enumerate(
        zip(tried, tokenizer.with_words(tried).pieces_within_text(tried), strict=True), tokenizer.vocabulary.size
    )
    new = {word: lacking[word] for index, (word, ids) in trial if index in ids}
    say(f"Of the {len(listed):,} words in {path}, {len(listed) - len(lacking):,} are known and {len(new):,} are added.")
    if left := [word for word in lacking if word not in new]:
        say(f"{len(left):,} keep their pieces, as they clash with the vocabulary: {', '.join(map(repr, left[:20]))}.")
    return tokenizer.with_words(list(new)), list(new.values())
