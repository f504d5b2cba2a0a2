import csv
import gzip
import io
import json
import textwrap

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from xopen import xopen

from plm_jax.data import lines
from plm_jax.data.readers import list_files, read_documents
from plm_jax.errors import UserError
from plm_jax.settings import Source

DOCUMENTS = ['She said "yes, please".\nThen; she left.', "北京是首都。\n上海很大。", "Café ¿qué?\nNA"]
FLAT = [document.replace("\n", " ") for document in DOCUMENTS]


def read(path, **settings):
    source = Source(path=str(path), **settings)
    return [document for file in list_files(source) for document in read_documents(file, source)[1]]


def table(delimiter=",", header=("id", "text"), documents=DOCUMENTS):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(documents)])
    return out.getvalue()


RECORDS = [{"id": number, "text": document} for number, document in enumerate(DOCUMENTS)]
FILES = {
    "blocks.txt": ("\n\n".join(DOCUMENTS), DOCUMENTS),
    "spaced.txt": ("\n \n\n".join(DOCUMENTS), DOCUMENTS),
    "lines.txt": ("\n".join(FLAT), FLAT),
    "wiki_00": (
        "".join(f'<doc id="1" title="x">\n{d.replace(chr(10), chr(10) * 2)}\n</doc>\n' for d in DOCUMENTS),
        DOCUMENTS,
    ),
    "wiki_01": ("\n".join(map(json.dumps, RECORDS)), DOCUMENTS),
    "a.jsonl": ("\n\n".join(map(json.dumps, RECORDS)), DOCUMENTS),
    "lines.json": ("\n".join(map(json.dumps, RECORDS)), DOCUMENTS),
    "array.json": (json.dumps(RECORDS, indent=2), DOCUMENTS),
    "object.json": (json.dumps({"version": 1, "data": RECORDS}), DOCUMENTS),
    "a.csv": (table(), DOCUMENTS),
    "SEMI.CSV": (table(";", ("ID", " Text")), DOCUMENTS),
    "title.csv": ("My corpus, 2026\n,\n" + table(header=("id", "content")) + ",\n", DOCUMENTS),
    "one.csv": ('tweet\nplain\n"with, comma"', ["plain", "with, comma"]),
    "inches.tsv": ('text\tn\n"Open\t1\nplain\t0\nA 15"\t1', ['"Open', "plain", 'A 15"']),
    "quoted.tsv": (table("\t"), DOCUMENTS),
    "bare.tsv": (
        'sentence\tlabel\n"Open quote\t1\nplain\t0\n"Half" quoted\t1',
        ['"Open quote', "plain", '"Half" quoted'],
    ),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved", ["plain", "windows", "padded", ".gz", ".bz2", ".xz", ".zst"])
def test_every_format_gives_the_same_documents_however_it_was_saved(name, saved, tmp_path):
    content, expected = FILES[name]
    content = {"windows": "\ufeff" + content.replace("\n", "\r\n"), "padded": f"\n\n{content}\n\n\n"}.get(
        saved, content
    )
    with xopen(tmp_path / (name + saved * saved.startswith(".")), "wb", threads=0) as file:
        file.write(content.encode())
    assert read(tmp_path) == expected


@given(
    st.lists(st.text("ab ,;\"'\t|\\é中", min_size=1).map(str.strip).filter(bool), min_size=1), st.sampled_from(",;\t")
)
def test_n_records_load_as_n_documents(tmp_path_factory, documents, delimiter):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_text(table(delimiter, documents=documents), "utf-8")
    assert read(path) == documents


def test_parquet(tmp_path):
    pq.write_table(pa.table({"id": range(4), "story": [*DOCUMENTS, None]}), tmp_path / "a.parquet")
    assert read(tmp_path, text="Story") == DOCUMENTS
    with pytest.raises(UserError, match=r"'id', 'story'.*data\.text"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("paragraph", "width"),
    [
        ("The rain went on, and nobody in the old house thought of leaving it. " * 6, 60),
        ("雨一直下着，老房子里没有人想要离开。" * 9, 35),
    ],
)
def test_wrapped_prose_is_joined_into_paragraphs_and_chapters(paragraph, width, tmp_path):
    wrapped, paragraph = textwrap.fill(paragraph, width), paragraph.strip()
    (tmp_path / "book.txt").write_text(f"One\n\n{wrapped}\n\n{wrapped}\n\n\n\nTwo\n\n{wrapped}\n", "utf-8")
    assert read(tmp_path) == [f"One\n{paragraph}\n{paragraph}", f"Two\n{paragraph}"]
    (tmp_path / "book.txt").write_text("\n\n".join([wrapped] * 3), "utf-8")
    assert read(tmp_path) == [paragraph] * 3


def test_titles_of_even_length_are_not_taken_for_wrapped_prose(tmp_path):
    titles = [f"market report for the week number {number}" for number in range(50)]
    (tmp_path / "titles.txt").write_text("\n".join(titles))
    assert read(tmp_path) == titles


def test_a_stray_empty_line_does_not_merge_long_documents(tmp_path):
    articles = [f"Article {number}." + " It goes on." * 40 for number in range(200)]
    (tmp_path / "a.txt").write_text("\n".join([*articles[:90], "", *articles[90:]]))
    assert read(tmp_path) == articles
    assert len(read(tmp_path, format="blocks")) == 2


def test_folders_and_globs_leave_out_hidden_files_and_run_folders(tmp_path):
    for name in ["b/2.txt", "a [old]/1.txt", "b/.DS_Store", ".git/config", "run/run.json", "c.md"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert read(tmp_path) == ["a [old]/1.txt", "b/2.txt", "c.md"]
    assert read(tmp_path / "*/*.txt") == ["a [old]/1.txt", "b/2.txt"]
    assert read(tmp_path / "a [old]") == ["a [old]/1.txt"]
    with pytest.raises(UserError, match="no files there"):
        read(tmp_path / "*.csv")


@pytest.mark.parametrize(
    ("encoding", "word", "line"), [("cp1252", "café", 5001), ("gb18030", "中文", 5001), ("utf-16", "中文", 1)]
)
def test_another_encoding_is_named_by_file_and_line_and_then_read(encoding, word, line, tmp_path):
    (tmp_path / "old.txt").write_text("plain words\n" * 5000 + word, encoding)
    with pytest.raises(UserError, match=rf"old\.txt, line {line}: .*data\.encoding"):
        read(tmp_path)
    assert read(tmp_path, encoding=encoding)[-1] == word


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"title": "b"}\n', "line 2: there is no column 'text'"),
        ("a.jsonl", b'{"text": {"en": "a"}}\n', "line 1: expected text"),
        ("a.csv", b'id,text\n1,fine\n2,"open\n3,more\n', "line 3: "),
        ("a.csv", b"id,text\n1,one, two\n", "line 2: 3 fields under a header of 2"),
        ("a.csv", b"title,abstract\na,b\nreview,d\n", "'title', 'abstract'"),
        ("a.csv", b"id,comment,kind\n1,,review\n2,bad,article\n", "'id', 'comment', 'kind'"),
        ("a.txt", b"Short.\n" * 900 + b"\n" + b"Short.\n" * 900, r"line 901: .*data\.format"),
        ("a.csv", b"body,content\na,b\n", "not clear which column"),
        ("a.txt.gz", gzip.compress(b"line\n" * 9999, mtime=0)[:-20], "cannot be read"),
        ("a.parquet", b"PAR1 cut", "not a readable Parquet"),
        ("a.tar.gz", b"", "Unpack it"),
    ],
)
def test_a_bad_file_gets_a_message_with_its_place(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message) as error:
        read(tmp_path)
    assert name in str(error.value)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "MAX_DOCUMENT", 100)
    (tmp_path / "a.txt").write_text("short\n" + "x" * 500)
    with pytest.raises(UserError, match="line 2: a document of more than 100"):
        read(tmp_path)


def test_one_column_directly_under_a_title(tmp_path):
    (tmp_path / "a.csv").write_text("Notes of March\ntext\nThe first.\nThe second.\n")
    assert read(tmp_path) == ["The first.", "The second."]
