"""Labelled files as people save them."""

import csv
import dataclasses
import gzip
import io
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from plm_jax import UserError
from plm_jax.data.dataset import hold_out, same_input
from plm_jax.data.records import Record, open_tables
from plm_jax.objective import resolve
from plm_jax.settings import Data, Source
from plm_jax.tasks.setup import read_labelled, records_of

ROWS = [
    ('She said "no", twice; then left', "neg"),
    ("好极了", "pos"),
    ("NA", "neg"),
    ("=1+1", "pos"),
    ("two\nlines", "pos"),
    ("", "neg"),
]


def read(path, task="classify", **reading):
    kind, settings = resolve({"name": task})
    return records_of(read_labelled(kind, Source(path=str(path), **reading), kind.needs(settings)))


def pairs(records):
    return [(record.text, record.label) for record in records]


def fit(path, task="classify", reading=None, **given):
    kind, settings = resolve({"name": task, **given})
    return kind.fit(settings, read(path, task, **reading or {}), {})


def table(rows, delimiter=",", **options):
    csv.writer(buffer := io.StringIO(), delimiter=delimiter, **options).writerows(rows)
    return buffer.getvalue()


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


AS_DICTS = [{"text": text, "label": label} for text, label in ROWS]
FILES = {
    "plain.csv": table([("text", "label"), *ROWS]),
    "marked.CSV": "\ufeff" + table([(" Text", "LABEL "), *ROWS], ";"),
    "titled.csv": "Reviews of March,,\n,,\n"
    + table([("id", "Review", "Sentiment"), *((7, *row) for row in ROWS)])
    + ",,\n",
    "joined.csv": table([("text", "label"), *ROWS[:3], (), ("text", "label"), *ROWS[3:]]),
    "other-names.csv": table([("", "text", "verdict"), *((n, *row) for n, row in enumerate(ROWS))]),
    "headerless.csv": table([row[::-1] for row in ROWS]),
    "excel.tsv": table([("sentence", "label"), *ROWS], "\t"),
    "all-quoted.tsv": table([("sentence", "label"), *ROWS], "\t", quoting=csv.QUOTE_ALL),
    "numbers.csv": table([(0, 1), *ROWS]),
    "table.txt": table([("text", "label"), *ROWS]),
    "with-names.json": json.dumps({"labels": ["neg", "pos"], "data": AS_DICTS}),
    "a.jsonl": "\n\n".join(map(json.dumps, AS_DICTS)),
    "lines.json.gz": gzip.compress("\n".join(map(json.dumps, AS_DICTS)).encode()),
    "array.json": json.dumps(AS_DICTS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "data": AS_DICTS}),
    "pandas.json": json.dumps({key: dict(enumerate(row[key] for row in AS_DICTS)) for key in ("text", "label")}),
    "columns.json": json.dumps({key: [row[key] for row in AS_DICTS] for key in ("text", "label")}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_examples(name, saved):
    assert pairs(read(saved(name, FILES[name]))) == ROWS


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), max_size=12), min_size=1, max_size=6))
def test_any_text_survives_a_csv_file(tmp_path_factory, texts):
    rows = [(text, f"class{number}") for number, text in enumerate(texts)]
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    path.write_text(table([("text", "label"), *rows]), "utf-8", newline="")
    assert pairs(read(path)) == rows


def test_excel(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("Data")
    for row in [["Survey"], [], [None, "Text", "Label"], [None, "good", 1], [], [None, 42, 0.0]]:
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    records = read(tmp_path / "a.xlsx")
    assert pairs(records) == [("good", "1"), ("42", "0")]
    assert str(records[1].where).endswith("a.xlsx, row 6")
    book.copy_worksheet(sheet)["B4"] = "copy"
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(UserError, match=r"several sheets.*'Data', 'Data Copy'.*data\.sheet"):
        read(tmp_path / "a.xlsx")
    assert read(tmp_path / "a.xlsx", sheet="data copy")[0].text == "copy"


def test_parquet_with_the_class_names_of_the_datasets_library(tmp_path):
    features = {"ner_tags": {"feature": {"names": ["O", "B-PER"], "_type": "ClassLabel"}}, "tokens": {"feature": {}}}
    content = pa.table({"tokens": [["Ann", "sings"]], "pos_tags": [[5, 6]], "ner_tags": [[1, 0]]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(content.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    assert pairs(read(tmp_path / "a.parquet", "tag")) == [(["Ann", "sings"], ["B-PER", "O"])]


@pytest.mark.parametrize("texts", [['"Open quote', 'shut quote"', "none"], ['"All in quotes"', " spaced", "none"]])
def test_glues_stray_quotes_and_byte_order_mark(texts, saved):
    lines = ["\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", *(f"1\t5\t6\t{text}\tb" for text in texts)]
    records = read(saved("a.tsv", "\r\n".join(lines)))
    assert [(record.text, record.text_pair, record.label) for record in records] == [(text, "b", "1") for text in texts]


def test_columns_by_name_or_number(saved):
    path = saved("cola.tsv", "gj04\t1\t\tOne more.\ngj04\t0\t*\tMore one.\n")
    assert pairs(read(path, text="4", label="2")) == [("One more.", "1"), ("More one.", "0")]
    path = saved("a.csv", "Titel;Inhalt;Klasse\nA;b;x\n")
    assert pairs(read(path, text=("titel", "inhalt"), label="Klasse")) == [("A b", "x")]
    assert read(path, text="Titel", text_pair="Inhalt", label="3")[0].text_pair == "b"


def test_lines_that_open_with_their_label(saved):
    assert pairs(read(saved("a.train", "DESC:def What is it ?\n\n1 \n0\n"))) == [
        ("What is it ?", "DESC:def"),
        ("", "1"),
        ("", "0"),
    ]
    assert pairs(read(saved("b.txt", "__label__a __label__b hot pot\n"))) == [("hot pot", ["a", "b"])]


SENTENCES = [(["#", "Ann", '"'], ["O", "B-PER", "O"]), (["#tag", "NA"], ["O", "B-LOC"])]
TAGGED = {
    "wnut.conll": '#\tO\nAnn\tB-PER\n"\tO\n\t\n#tag\tO\nNA\tB-LOC\n',
    "2003.txt": '-DOCSTART- -X- O\n\n# X O\nAnn NNP B-PER\n" X O\n\n\n#tag X O\r\nNA X B-LOC',
    "counted.conll": '1 # O\n2 Ann B-PER\n3 " O\n-DOCSTART- X O\n1 #tag O\n2 NA B-LOC\n',
    "header.tsv": 'token\ttag\n# id = 1\n#\tO\nAnn\tB-PER\n"\tO\n\n# id = 2\n#tag\tO\nNA\tB-LOC\n',
    "numbered.csv": 'Sentence #,Word,POS,Tag\nS 1,#,X,O\n,Ann,X,B-PER\n,"""",X,O\nS 2,#tag,X,O\n,NA,X,B-LOC\n',
    "gaps.csv": 'word,tag\n#,O\nAnn,B-PER\n"""",O\n,\n#tag,O\nNA,B-LOC\n',
    "lists.csv": table(
        [("tokens", "ner_tags"), *((repr(words), repr(tags).replace(",", "")) for words, tags in SENTENCES)]
    ),
    "spaced.tsv": "sentence\tlabels\n" + "".join(f"{' '.join(words)}\t{' '.join(tags)}\n" for words, tags in SENTENCES),
    "a.jsonl": "\n".join(json.dumps({"tokens": words, "ner_tags": tags}) for words, tags in SENTENCES),
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_layout_of_tags_gives_the_same_sentences(name, saved):
    assert pairs(read(saved(name, TAGGED[name]), "tag")) == SENTENCES


def test_conllu_without_ranges_and_empty_nodes(saved):
    words = [("1-2", "don't", "_"), ("1", "do", "AUX"), ("2", "n't", "PART"), ("2.1", "go", "VERB")]
    sentence = "# text = don't\n" + "".join(
        f"{n}\t{word}\t_\t{tag}\tx{tag}" + "\t_" * 5 + "\n" for n, word, tag in words
    )
    path = saved("a.conllu", sentence + "\n" + sentence)
    assert pairs(read(path, "tag")) == [(["do", "n't"], ["AUX", "PART"])] * 2
    assert read(path, "tag", label="xpos")[0].label == ["xAUX", "xPART"]


def test_questions_in_squads_layout_and_in_tables(saved):
    answers, context = [{"text": "1999", "answer_start": 3}], "In 1999."
    questions = [
        {"question": "When?", "answers": [{"text": 1999, "answer_start": 3}]},
        {"question": "Who?", "answers": []},
    ]
    flat = [
        ("When?", context, {"text": ["1999"], "answer_start": [3]}),
        ("Who?", context, {"text": [], "answer_start": []}),
    ]
    files = {
        "a.json": json.dumps({"version": "2", "data": [{"paragraphs": [{"context": context, "qas": questions}]}]}),
        "b.jsonl": "\n".join(
            json.dumps(dict(zip(("question", "context", "answers"), row, strict=True))) for row in flat
        ),
        "c.csv": table([("question", "context", "answers"), *flat]),
        "d.csv": f"context,question,answer_start,answer\n{context},When?,3,1999\n{context},Who?,,\n",
    }
    for name, content in files.items():
        found = [(each.text, each.text_pair, each.label) for each in read(saved(name, content), "span")]
        assert found == [("When?", context, answers), ("Who?", context, [])], name


def test_choices_and_how_they_are_numbered(saved):
    item = '<item id="1" asks-for="cause" most-plausible-alternative="2"><p>Wet.</p><a1>Sun.</a1><a2>Rain.</a2></item>'
    story = "InputSentence1,InputSentence2,RandomFifthSentenceQuiz1,RandomFifthSentenceQuiz2,AnswerRightEnding\n"
    files = {
        ("a.xml", "1"): f'<?xml version="1.0"?>\n<!DOCTYPE c SYSTEM "absent.dtd"><c>{item}</c>',
        ("b.csv", "1"): story + "Wet.,So wet.,Sun.,Rain.,2\n",
        ("c.csv", "A"): "question,A,B,C,answer\nWet.,Sun.,Rain.,,B\n",
        ("d.jsonl", "0"): '{"context": "Wet.", "endings": ["Sun.", "Rain."], "label": 0}',
        ("e.jsonl", "text"): '{"question": "Wet.", "options": ["Sun.", "Rain."], "answer": "Rain."}',
    }
    for (name, numbering), content in files.items():
        (record,) = read(path := saved(name, content), "choice")
        assert (record.text[:4], record.choices, fit(path, "choice")) == (
            "Wet.",
            ["Sun.", "Rain."],
            {"numbering": numbering},
        )
    with pytest.raises(UserError, match="from 0 or from 1"):
        fit(saved("f.csv", "question,A,B,C,answer\nWet.,Sun.,Rain.,Fog.,1\n"), "choice")


def test_several_labels_to_a_text(saved):
    for content in "text,label\na,x|y\nb,x\nc,\n", "text,labels\na,\"['x', 'y']\"\nb,['x']\nc,[]\n":
        assert fit(saved("a.csv", content)).items() >= {"labels": ("x", "y"), "multi_label": True}.items()
    path = saved("b.csv", "text,x,y\na,1,TRUE\nb,1.0,\nc,0,no\n")
    assert [record.label for record in read(path, label=("x", "y"))] == [["x", "y"], ["x"], []]
    assert read(saved("d.jsonl", '{"text": "a", "labels": [0, 1, 1.0, 0]}'))[0].label == ["1", "2"]
    assert fit(saved("e.csv", 'text,label\na,8\nb,20\nc,"8,20"\n'))["labels"] == ("8", "20")
    assert not fit(saved("c.csv", 'text,label\na,"Food, drink"\nb,Sport\n'))["multi_label"]


def test_spellings_of_a_label_are_one_label_and_numbers_sort_as_numbers(saved):
    assert fit(saved("a.csv", "text,label\na,Pos.\nb,pos \nc,pos\nd,neg\n"))["labels"] == ("neg", "pos")
    assert fit(saved("b.csv", "text,label\na,10\nb,2\nc,2.0\nd,-1\n"))["labels"] == ("-1", "2", "10")
    assert [
        r.label for r in read(saved("c.csv", "text;score\na;3,5\nb;\u22121e3\nc;1.200,5\nd;1.200\n"), "regress")
    ] == [3.5, -1000, 1200.5, 1.2]


MANY = "".join(f"text number {number},{number % 2}\n" for number in range(30))


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("classify", "a.csv", "text,label\na,x\nb,\n", "line 3: the label is empty"),
        ("classify", "a.csv", "text,label\na, b,x\n", "line 2: 3 fields"),
        ("classify", "a.csv", "label,text,note\nx,half\nof it,n\n", "line 2: 2 fields"),
        (
            "classify",
            "a.csv",
            'text,label\nfine,x\n"open,x\nshut",y\nfine,y\n',
            "line 3: a quote is not closed until line 4",
        ),
        (
            "classify",
            "a.csv",
            "review,comment,label\na,b,x\n",
            "holds the text.*'review', 'comment', 'label'.*data.text",
        ),
        ("classify", "a.csv", "text,one,two\na,b,x\n", "holds the label.*'text', 'one', 'two'.*data.label"),
        ("classify", "a.csv", "id,text\n1,a\n2,b\n", "holds the label"),
        ("classify", "a.csv", "text,label,label\na,x,y\n", "holds the label"),
        ("classify", "a.csv", "Inhalt,Klasse\n" + MANY, "line 1: .*'Inhalt', 'Klasse'"),
        ("classify", "a.csv", "text,label\na,x\nb,x\n", "only the label 'x'"),
        (
            "classify",
            "a.txt",
            "".join(f"Word{n} opens this line\n" for n in range(30)),
            "do not seem to open with a label",
        ),
        ("classify", "a.csv", "text,label\n" + "".join(f"a,{n}x\n" for n in range(30)), "30 labels for 30 examples"),
        (
            "classify",
            "a.jsonl",
            '{"text": "a", "label": [0, 1]}\n{"text": "a", "label": [1, 0]}',
            "list labels or mark",
        ),
        ("regress", "a.csv", 'text,score\n"Great,1.25\nso so,2.5\nbad 5",3.1\n', "line 2: a quote is not closed"),
        ("tag", "a.conll", "1\tBerlin\tB-LOC\tO\n2\tist\tO\tO\n", "column numbers"),
        ("tag", "a.csv", "doc,word,tag\n" + "1,a,O\n" * 200, "where sentences end"),
        ("classify", "a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', "line 2: this record has no 'label'"),
        ("classify", "a.csv", "text,label\n", "holds no records"),
        ("classify", "a.xlsx", "PK cut", "not a readable workbook"),
        ("classify", "a.train", b"0 caf\xe9\n", r"line 1: .*data\.encoding"),
        ("regress", "a.csv", 'text,score\na,"1,234"\n', "line 2: the comma in 1,234"),
        ("regress", "a.csv", "text,score\na,1\nb,2\nc,2\nTotal,5\n", "line 5: this is the total"),
        ("classify", "a.csv", "text,label\na,x\nb,#N/A\n", "line 3: the label is #N/A"),
        ("regress", "a.csv", "text,score\na,1\nb,nan\n", "line 3: 'nan' is not a plain number"),
        ("tag", "a.conll", "a O\n" * 20 + "b\n", "line 21: 1 fields"),
        ("tag", "a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}', "line 1: 2 words and 1 tags"),
        ("span", "a.json", '{"data": [{"paragraphs": [{"qas": [{"question": "a"}]}]}]}', "question 1: not in SQuAD"),
        ("choice", "a.xml", "<c><item>", "not valid XML"),
    ],
)
def test_a_bad_file_gets_a_message_with_its_place(task, name, content, message, saved):
    with pytest.raises(UserError, match=message) as error:
        fit(saved(name, content), task)
    assert name in str(error.value)


def test_a_header_is_not_read_as_data_when_columns_are_given_by_number(saved):
    with pytest.raises(UserError, match="'Inhalt', 'Klasse'"):
        read(saved("a.csv", "Inhalt,Klasse\n" + MANY), text="1", label="2")


def unlabelled(path, task="classify", remembered=None, **given):
    kind, settings = resolve({"name": task, **given})
    needs = dataclasses.replace(kind.needs(settings), labelled=False, remembered=remembered or {})
    tables = open_tables(Source(path=str(path)), needs)
    return [kind.parse(record, labelled=False) for table in tables for record in table.records]


def test_data_is_not_taken_for_a_header(saved):
    assert read(saved("a.conll", "Text\tO\nme\tO\n"), "tag")[0].text == ["Text", "me"]
    rows = [("How do I pay?", "question"), ("Why?", "question"), ("It broke.", "fault"), ("Who?", "question")]
    assert pairs(read(saved("a.csv", table(rows)))) == pairs(read(saved("a.txt", table(rows, ";")))) == rows
    texts = ["It is a fine one", "Bad", "review", "", "Good"]
    assert [record.text for record in unlabelled(saved("b.csv", table([text] for text in texts)))] == texts
    with pytest.raises(UserError, match="'Great'"):
        unlabelled(saved("c.csv", "Great\nBad\n"))


def test_the_training_files_columns_are_used_again_only_where_they_fit(saved):
    model = {"labels": ["what", "who"], "remembered": {"text": ["1"], "label": ["2"]}}
    assert unlabelled(saved("a.tsv", "good one\twho\tnote\n"), **model)[0].text == "good one"
    with pytest.raises(UserError, match="'a1', 'good one here'"):
        unlabelled(saved("b.tsv", "a1\tgood one here\na2\tbad\n"), **model)
    lines = saved("a.txt", "what is it\nwho is it\n")
    assert unlabelled(lines, **model)[0].text == "what is it"
    assert unlabelled(lines, **model | {"remembered": {"label": ["first word"]}})[0].text == "is it"
    with pytest.raises(UserError, match=r"'title' \+ 'body' together"):
        unlabelled(saved("c.csv", "id,title\n1,a\n"), remembered={"text": ["title", "body"]})
    (record,) = unlabelled(saved("d.csv", "question,B,A,C\nq,b,a,c\n"), "choice", {"choices": ["A", "B"]})
    assert record.choices == ["a", "b", "c"]


def test_answers_that_look_like_lists_or_are_only_places(saved):
    records = [{"question": "q", "context": "a [1] b", "answer": answer} for answer in ("[1]", {"start": 2, "end": 5})]
    found = read(saved("a.jsonl", "\n".join(map(json.dumps, records))), "span")
    assert [record.label[0]["text"] for record in found] == ["[1]", "[1]"]


def test_the_held_out_share_is_stratified_and_shares_no_text_with_training():
    counts = {"common": 300, "less": 100, "rare": 10, "lone": 1}
    records = [
        Record(None, f"{name.upper() if n % 2 else name} {n // 2}", label=name)
        for name, count in counts.items()
        for n in range(count)
    ]

    def split(records):
        return hold_out(records, Data(held_out=0.2), lambda record: record.label, same_input)

    train, held_out = split(records)
    assert len(train) + len(held_out) == len(records)
    assert [sum(record.label == name for record in held_out) for name in counts] == [60, 20, 2, 0]
    assert not {record.text.lower() for record in train} & {record.text.lower() for record in held_out}
    assert split(records[::-1])[1] == held_out[::-1]


def test_a_chinese_sheet_with_a_title_and_row_numbers(tmp_path):
    (tmp_path / "a.csv").write_text(
        "酒店评论,,\r\n序号,标题,评论内容,情感\r\n1,甲,很好,好评\r\n2,乙,太吵,差评\r\n,,\r\n", "gbk"
    )
    records = read(tmp_path / "a.csv", encoding="gb18030")
    assert (pairs(records), [record.id for record in records]) == ([("很好", "好评"), ("太吵", "差评")], ["1", "2"])
