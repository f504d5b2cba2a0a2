"""From text to a sentence bank. Every step skips what an earlier attempt, or another job, has finished."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from plm_jax import hosts
from plm_jax.bucket import locate, remove
from plm_jax.console import say
from plm_jax.data import staging
from plm_jax.data.planning import Wanted, read_plan, write_plan
from plm_jax.data.prepare import ArrayTask, LeftToOthers, fingerprint, store_root, waiting
from plm_jax.data.readers import File, list_files
from plm_jax.data.segment import sentences
from plm_jax.data.store import combined_digest
from plm_jax.errors import UserError
from plm_jax.files import FORMAT, read_record, write_record
from plm_jax.locks import locked
from plm_jax.selftrain.bank import MANIFEST, SHARD_RECORD, Bank, plan_blocks, sentence_key, write_shard
from plm_jax.selftrain.encoder import SentenceEncoder, usual_encoder
from plm_jax.selftrain.settings import BankSettings, SelfTraining
from plm_jax.settings import Source, keys_under

_RULES = 1  # raise it when the same files would give other sentences


def open_bank(config: SelfTraining, task: ArrayTask | None = None) -> tuple[Bank, SentenceEncoder]:
    """`data.bank` is a bank, or text of which one is kept beside the token stores."""
    paths = config.data.bank
    if built := [path for path in paths if (locate(path, pattern=True) / MANIFEST).is_file()]:
        if len(paths) > 1:
            raise UserError(f"{built[0]} is a finished bank, which takes no more text. Give it alone.")
        bank = Bank(locate(built[0]))
        encoder = SentenceEncoder(config.bank.encoder or bank.facts["encoder"], config.hardware)
        if encoder.digest != bank.facts["encoder_digest"]:
            raise UserError(
                f"{built[0]} was embedded by {bank.facts['encoder']} as it was then, and {encoder.name} gives other "
                "vectors. Name that model with bank.encoder, or give the bank's text as data.bank."
            )
    else:
        sources = [config.bank.source(path) for path in paths]
        with keys_under("bank", BankSettings):
            files = [list_files(source) for source in sources]
        encoder = SentenceEncoder(config.bank.encoder or usual_encoder(config), config.hardware)
        root = store_root(config.data.store, "banks")
        if not hosts.all_see(root):
            raise UserError(f"Not every host sees {root}. Give data.store a folder on a shared disk, or gs://...")
        key = [FORMAT, _RULES, config.bank.split, encoder.digest, *map(fingerprint, sources, files)]
        folder = root / hosts.on_lead(lambda: f"bank-{combined_digest(key)}")
        _embed(folder, sources, files, config.bank, encoder, task)
        bank = Bank(folder)
    hosts.on_lead(lambda: _write_indexes(bank))
    return bank, encoder


def _embed(
    folder: Path,
    sources: list[Source],
    files: list[list[File]],
    settings: BankSettings,
    encoder: SentenceEncoder,
    task: ArrayTask | None,
) -> None:
    scratch = folder / "scratch"

    def is_finished() -> bool:
        blocks = read_record(folder / MANIFEST)["blocks"] if (folder / MANIFEST).exists() else []
        return bool(blocks) and all(_is_written(folder / name) for block in blocks for name in block["shards"])

    def begin(lock: contextlib.ExitStack) -> None:
        _hold(lock, folder)
        if not is_finished() and read_plan(scratch) is None:
            write_record(folder / "stores.json", {"sources": [source.path for source in sources]})
            units = staging.Units(_sentences if settings.split else _whole, sentence_key)
            with keys_under("bank", BankSettings):
                write_plan(scratch, [Wanted(source, None, 0, False) for source in sources], files, units)

    def finish() -> bool:
        if left := [name for name in parts if not _is_written(folder / name)]:
            say(f"{len(left):,} of {len(parts):,} shards in {folder} are left to the other parts.")
            return False
        shards = {name: read_record(folder / name / SHARD_RECORD) for name in parts}
        counts = {name: shard["sentences"] for name, shard in shards.items()}
        facts = {"encoder": encoder.name, "encoder_digest": encoder.digest, "width": encoder.width}
        facts |= {"split": settings.split, "language": settings.language}
        facts |= {"duplicates": sum(each.duplicates for each in planned), "blocks": plan_blocks(counts)}
        write_record(folder / MANIFEST, facts | {"digest": combined_digest([encoder.digest, shards])})
        remove(scratch / "plan.json")
        remove(scratch)
        return True

    if hosts.on_lead(is_finished):
        return
    with contextlib.ExitStack() as lock:
        hosts.on_lead(lambda: begin(lock))
        if hosts.on_lead(is_finished):
            return
        planned = read_plan(scratch) or []
        parts = {f"shard-{n:05}": part for n, part in enumerate(part for each in planned for part in each.parts)}
        if task:
            lock.close()
        for name in list(parts)[task.index :: task.count] if task else parts:
            if not hosts.on_lead(lambda: _is_written(folder / name)):  # noqa: B023
                texts = parts[name].texts(staging.Fate.TRAIN)
                say(f"Embedding {len(texts):,} sentences by {encoder.name}: {name} of {len(parts):,} in {folder}")
                vectors = encoder(texts)
                hosts.on_lead(lambda: write_shard(folder / name, texts, vectors))  # noqa: B023
        if task:
            _hold(lock, folder)
        if not hosts.on_lead(lambda: is_finished() or finish()):
            raise LeftToOthers


def _write_indexes(bank: Bank) -> None:
    with contextlib.ExitStack() as lock:
        if bank.missing_indexes():
            _hold(lock, bank.folder)
        for block in bank.missing_indexes():
            bank.write_index(block)


def _hold(held: contextlib.ExitStack, folder: Path) -> None:
    held.enter_context(locked(folder, waiting))


def _is_written(shard: Path) -> bool:
    return (shard / SHARD_RECORD).exists()


def _sentences(document: str, language: str) -> Iterator[str]:
    return (text for text in map(str.strip, sentences(document, language)) if any(map(str.isalpha, text)))


def _whole(document: str, language: str) -> Iterator[str]:
    yield document.replace("\n", " ")
