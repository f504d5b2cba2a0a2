import importlib.util
import json
import struct

import pytest
import tensorflow_datasets as tfds
from tensorboardX.record_writer import masked_crc32c

from plm_jax.data.tfds import _library, _serialized
from plm_jax.errors import UserError

from support import arguments, logged, make_documents, plm
from test_readers import read

DOCUMENTS = [*make_documents(99), "中文也可以。"]


class Farm(tfds.core.GeneratorBasedBuilder, skip_registration=True):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = tfds.features.FeaturesDict(
            {"story": tfds.features.Text(), "label": tfds.features.ClassLabel(num_classes=2)}
        )
        return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(DOCUMENTS), "test": self._generate_examples(["A test."])}

    def _generate_examples(self, documents):
        return ((number, {"story": document, "label": 0}) for number, document in enumerate(documents))


def build(folder, file_format):
    _library()  # keeps TFDS off the network
    builder = Farm(data_dir=folder, file_format=file_format)
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    return folder / "farm" / "1.0.0"


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_splits_and_slices_are_read_without_tensorflow(file_format, tmp_path):
    assert importlib.util.find_spec("tensorflow") is None
    path = f"tfds:{build(tmp_path, file_format)}"
    assert read(path) == DOCUMENTS
    assert read(path, split="train[10:20]") == DOCUMENTS[10:20]
    assert read(path, split="test") == ["A test."]
    with pytest.raises(UserError, match="no column 'text'"):
        read(path, text="text")


def test_tfrecord_files(tmp_path):
    """Writing them needs TensorFlow, so the records are framed here as the format's definition says."""
    folder = build(tmp_path, "array_record")
    for old in list(folder.glob("*.array_record*")):
        with (folder / old.name.replace("array_record", "tfrecord")).open("wb") as file:
            for record in _serialized(old, "array_record"):
                for part in struct.pack("<Q", len(record)), record:
                    file.write(part + struct.pack("<I", masked_crc32c(part)))
        old.unlink()
    info = json.loads((folder / "dataset_info.json").read_text())
    (folder / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    assert read(f"tfds:{folder}") == DOCUMENTS


def test_the_command_trains_on_a_data_set_by_name(small, tmp_path, monkeypatch):
    build(tmp_path, "array_record")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    result = plm("train", "fast", *arguments(small | {"data.train": "tfds:farm", "steps": 60}), "out=run", cwd=tmp_path)
    assert "1 as TFDS" in result.stderr
    assert logged(tmp_path / "run")[-1]["eval/loss"] < logged(tmp_path / "run")[0]["loss"] - 1
    with pytest.raises(UserError, match=r"tfds:no_such_set: .*TFDS_DATA_DIR"):
        read("tfds:no_such_set")
