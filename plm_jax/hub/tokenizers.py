"""A tokenizer as the files from which transformers' AutoTokenizer gives the same ids."""

import json
from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from plm_jax.data.sentencepiece_tokenizer import Piece, SentencePieceTokenizer
from plm_jax.data.tokenizer import Tokenizer
from plm_jax.models.architecture import Architecture


def tokenizer_files(
    tokenizer: Tokenizer, arch: Architecture, own: dict[str, Any], *, of_family: bool
) -> dict[str, bytes]:
    """`of_family` says that it came with the model, so that transformers takes it for the right kind.

    `own` holds further settings.
    """
    files = dict(tokenizer.files)
    config = json.loads(files.get("tokenizer_config.json", "{}"))
    if isinstance(tokenizer, SentencePieceTokenizer):
        if tokenizer.is_plain_bpe:  # the tokenizers library has its own ways with Unigram's ties and with normalization
            files["tokenizer.json"] = _converted(tokenizer).to_str().encode()
        else:
            files["tokenizer.model"] = tokenizer.model.SerializeToString()
            config = {"special_tokens_pattern": "cls_sep", "token_type_ids_pattern": "bert_style", "legacy": True}
            mask = {"content": _spellings(tokenizer)["mask"], "lstrip": True, "rstrip": True, "special": True}
            config["added_tokens_decoder"] = {str(tokenizer.vocabulary.mask): mask}  # or spaces around it stay
    if not of_family or not config or "tokenizer.json" not in files:
        # Without a class, transformers would build its model family's own kind of tokenizer, and give wrong ids.
        inputs = ["input_ids", *["token_type_ids"] * (arch.token_types > 1), "attention_mask"]
        kind = "PreTrainedTokenizerFast" if "tokenizer.json" in files else "SentencePieceBackend"
        config |= {"tokenizer_class": kind, "model_input_names": inputs, "model_max_length": arch.max_positions}
        config |= {f"{role}_token": spelling for role, spelling in _spellings(tokenizer).items()}
    if arch.causal and not of_family:  # a decoder takes its text without a frame
        config |= {"model_input_names": ["input_ids", "attention_mask"]}
        config |= {} if (end := tokenizer.vocabulary.end) is None else {"eos_token": tokenizer.decode([end]).strip()}
        if "tokenizer.json" in files:
            files["tokenizer.json"] = json.dumps(
                json.loads(files["tokenizer.json"]) | {"post_processor": None}
            ).encode()
        else:
            config["special_tokens_pattern"] = "none"
    if own.get("add_prefix_space"):  # some classes take this from the config, and others from the file
        files["tokenizer.json"] = files["tokenizer.json"].replace(
            b'"add_prefix_space": false', b'"add_prefix_space": true'
        )
    config.setdefault("model_max_length", arch.max_positions)
    return files | {"tokenizer_config.json": json.dumps(config | own, indent=1, ensure_ascii=False).encode()}


def _spellings(tokenizer: Tokenizer) -> dict[str, str]:
    vocabulary = tokenizer.vocabulary
    roles = {"pad": vocabulary.pad, "cls": vocabulary.cls, "sep": vocabulary.sep, "mask": vocabulary.mask}
    roles |= {} if vocabulary.unknown is None else {"unk": vocabulary.unknown}
    return {role: tokenizer.decode([index]).strip() for role, index in roles.items()}


def _converted(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    pieces, spellings = tokenizer.model.pieces, _spellings(tokenizer)
    ids = {piece.piece: index for index, piece in enumerate(pieces)}
    scores = {piece.piece: piece.score for piece in pieces if piece.type == Piece.NORMAL}
    merges = [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]
    converted = tokenizers.Tokenizer(
        models.BPE(ids, merges, unk_token=spellings["unk"], fuse_unk=True, byte_fallback=True)
    )

    # SentencePiece puts one ▁ before a text, even before a space, and there must be none after a [MASK]. Metaspace
    # adds its mark only where none stands, so the first step adds a plain space to text whose spaces are all ▁ by then.
    converted.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = [pre_tokenizers.Metaspace(mark, when, split=False) for mark, when in ((" ", "first"), ("▁", "never"))]
    converted.pre_tokenizer = pre_tokenizers.Sequence(steps)
    converted.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    special = [pieces[index].piece for index in tokenizer.vocabulary.special]
    converted.add_special_tokens(
        [tokenizers.AddedToken(piece, lstrip=piece == spellings["mask"], special=True) for piece in special]
    )
    cls, sep = spellings["cls"], spellings["sep"]
    converted.post_processor = processors.TemplateProcessing(
        f"{cls} $A {sep}", f"{cls} $A {sep} $B:1 {sep}:1", [(cls, ids[cls]), (sep, ids[sep])]
    )
    return converted
