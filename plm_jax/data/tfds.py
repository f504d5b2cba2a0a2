"""TensorFlow Datasets, read file by file without TensorFlow."""

import functools
import importlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from plm_jax.data.tables import Place, Row, class_name
from plm_jax.data.text_column import text_column, texts_of
from plm_jax.errors import UserError
from plm_jax.settings import Source


@functools.cache
def _library() -> Any:
    import tensorflow_datasets as tfds

    # Left alone, TFDS asks Google Cloud Storage about every name, even that of a local data set.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    tfds.core.visibility.set_availables([tfds.core.visibility.DatasetType.TFDS_PUBLIC])
    return tfds


def tfds_files(name: str, source: Source) -> list[tuple[Path, range]]:
    """The files of the source's split, with the records that the split takes from each."""
    tfds = _library()
    try:
        if Path(name, "dataset_info.json").is_file():
            builder = tfds.builder_from_directory(name)
        else:
            importlib.import_module("tensorflow_datasets.text")  # registers glue, c4, wikipedia and others
            builder = tfds.builder(name)
        if not builder.is_prepared():
            download = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=download, file_format="array_record")
        pieces = builder.info.splits[source.split].file_instructions
    except Exception as error:  # builders raise whatever their downloaders and parsers do
        reason = (str(error).strip() or type(error).__name__).splitlines()[0]
        raise UserError(
            f"tfds:{name}: {reason} Check the name and the split, or build the data set with `tfds build`. "
            "It is looked for in TFDS_DATA_DIR, or else in ~/tensorflow_datasets."
        ) from None
    return [(Path(piece.filename), range(piece.skip, piece.skip + piece.take)) for piece in pieces]


def read_tfds(path: Path, records: range, wanted: str | None) -> Iterator[str]:
    tfds = _library()
    info = tfds.builder_from_directory(path.parent).info
    names = [name for name, feature in info.features.items() if isinstance(feature, tfds.features.Text)]
    column = text_column(list(info.features.keys()) if wanted or not names else names, wanted, str(path.parent))
    return texts_of(read_rows(path, records, [column]), column)


def read_rows(path: Path, records: range, columns: list[str] | None = None) -> Iterator[Row]:
    """Class numbers become their names."""
    info = _library().builder_from_directory(path.parent).info
    names = {column: getattr(info.features[column], "names", None) for column in columns or info.features.keys()}
    serialized = itertools.islice(_serialized(path, info.file_format.value), records.start, records.stop)
    for number, raw in itertools.zip_longest(records, serialized):
        if raw is None:
            raise UserError(f"{path} is cut short. Build or copy the data set again.")
        place, example = Place(path, "record", number + 1), info.features.deserialize_example_np(raw)
        row = {column: _decoded(example[column], place) for column in names}
        yield place, row | {column: class_name(row[column], own) for column, own in names.items() if own}


def _decoded(value: Any, place: Place) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_decoded(each, place) for each in value]
    if isinstance(value, dict):
        return {key: _decoded(each, place) for key, each in value.items()}
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise UserError(f"{place}: this is not UTF-8 text. Name the text feature with data.text.") from None


def _serialized(path: Path, file_format: str) -> Iterator[bytes]:
    if file_format == "parquet":
        import pyarrow.parquet as pq

        for batch in pq.ParquetFile(path).iter_batches(1024):
            yield from batch[0].to_pylist()
    elif file_format == "array_record":
        from array_record.python.array_record_module import ArrayRecordReader

        reader = ArrayRecordReader(str(path))
        yield from (reader.read() for _ in range(reader.num_records()))
    else:
        import grain

        yield from grain.experimental.TFRecordIterDataset(str(path))
