"""Each task's predictions here and in transformers, for our exports and for published fine-tuned models."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from torchmetrics.functional.text import squad

import plm_jax
from plm_jax.data.records import Record
from plm_jax.tasks.span import Span

from reference import TEXTS, load_whole
from support import make_paraphrases, make_records, write_jsonl

pytestmark = pytest.mark.usefixtures("quick_compiling")
LONG = " ".join(TEXTS)
PAIRS = [(TEXTS[0], TEXTS[3]), (LONG, "Short."), ("Short.", LONG), (LONG, LONG + " More."), (LONG + " More.", LONG)]
SENTENCES = [
    "My name is Wolfgang and I live in Berlin, near the Bundestag.",
    "Angela Merkel's office said that Siemens AG and the United Nations would meet in New York City on Monday.",
    "Zbigniew Brzezinski flew Lufthansa from São Paulo to the French Open.",
]


def theirs(folder, ending):
    network = load_whole(folder, getattr(transformers, f"AutoModelFor{ending}"))
    return network.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def compare_sequences(ours, folder, inputs):
    network, tokenizer = theirs(folder, "SequenceClassification")
    for texts, found in zip(inputs, ours.predict(inputs), strict=True):
        encoded = tokenizer(*[texts] if isinstance(texts, str) else texts, truncation=True, return_tensors="pt")
        (logits,) = network(**encoded).logits
        if "value" in found:
            assert found["value"] == pytest.approx(logits.item(), 1e-4, 1e-3)
            continue
        several = network.config.problem_type == "multi_label_classification"
        scores = dict(enumerate((logits.sigmoid() if several else logits.softmax(0)).tolist()))
        assert found["scores"] == pytest.approx({network.config.id2label[i]: scores[i] for i in scores}, abs=1e-4)


def compare_tags(ours, folder, sentences):
    network, tokenizer = theirs(folder, "TokenClassification")
    for words, found in zip(sentences, ours.predict(sentences), strict=True):
        encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best = network(**encoded).logits[0].argmax(-1).tolist()
        firsts = [encoded.word_ids().index(word) for word in range(len(words))]
        assert found["tags"] == [network.config.id2label[best[first]] for first in firsts]


def compare_spans(ours, folder, questions):
    network, tokenizer = theirs(folder, "QuestionAnswering")
    for (question, context), found in zip(questions, ours.predict(questions), strict=True):
        encoded = tokenizer(question, context, return_tensors="pt")
        output = network(**encoded)
        inside = {i: encoded.token_to_chars(i) for i, text in enumerate(encoded.sequence_ids()) if text == 1}
        inside = {index: span for index, span in inside.items() if context[span.start : span.end].strip()}
        spans = [(first, last) for first in inside for last in inside if 0 <= last - first < 30]
        first, last = max(spans, key=lambda span: output.start_logits[0, span[0]] + output.end_logits[0, span[1]])
        assert found["answer"] == context[inside[first].start : inside[last].end].strip()


def compare_choices(ours, folder, records):
    network, tokenizer = theirs(folder, "MultipleChoice")
    for record, found in zip(records, ours.predict(records), strict=True):
        texts = [record["text"]] * len(record["choices"])
        encoded = tokenizer(texts, record["choices"], truncation=True, padding=True, return_tensors="pt")
        logits = network(**{name: array[None] for name, array in encoded.items()}).logits
        assert found["scores"] == pytest.approx(logits[0].softmax(0).tolist(), abs=1e-4)


QUESTIONS = [("Who?", SENTENCES[0]), ("Where did he fly?", "A  cat flew to  São Paulo.")]
CHOICES = [{"text": "Why?", "choices": TEXTS[:2]}, {"text": LONG, "choices": ["A cat.", LONG, "A dog barks."]}]
CASES = {
    "classify": (compare_sequences, [*TEXTS, LONG * 2]),
    "regress": (compare_sequences, PAIRS),
    "tag": (compare_tags, [SENTENCES[0].split(), ["Unbelievably", ",", "北京", "sleeps"]]),
    "span": (compare_spans, QUESTIONS),
    "choice": (compare_choices, CHOICES),
}


def check_export(init, task, folder, **objective):
    records = make_records(task, 20)
    records = [record | {"text_pair": "A second text"} for record in records] if task == "regress" else records
    overrides = {"data.train": write_jsonl(folder / "train.jsonl", records), "data.held_out": 0, "seq_len": 63}
    objective |= {"unanswerable": False} if task == "span" else {}
    run = plm_jax.train(task, init=init, steps=1, batch_size=4, objective=objective, out=folder / "run", **overrides)
    (ours := plm_jax.load(run)).export(folder / "export")
    compare, inputs = CASES[task]
    compare(ours, folder / "export", inputs)


@pytest.mark.parametrize("task", CASES)
def test_a_fine_tuned_model_exports(model, task, tmp_path):
    if "xlm" in model.rpartition("/")[2] and task not in ("tag", "span"):
        pytest.skip("it differs from RoBERTa only in its tokenizer")
    check_export(model, task, tmp_path)


@pytest.fixture(scope="module")
def own(text, tmp_path_factory):
    sizes = {"model.layers": 2, "model.width": 32, "model.heads": 2, "tokenizer.vocab_size": 400, "batch_size": 4}
    return plm_jax.train("fast", data={"train": text}, steps=1, seq_len=64, out=tmp_path_factory.mktemp("own"), **sizes)


@pytest.mark.parametrize("task", CASES)
def test_a_model_trained_here_from_scratch_exports(own, task, tmp_path):
    check_export(own, task, tmp_path, **{"multi_label": True} if task == "classify" else {})


def test_a_sentence_encoder_trained_here_loads_in_sentence_transformers(own, tmp_path):
    pairs = write_jsonl(tmp_path / "pairs.jsonl", make_paraphrases(20))
    run = plm_jax.train("sase", init=own, data={"train": pairs, "held_out": 0}, steps=1, seq_len=64, out=tmp_path / "r")
    (ours := plm_jax.load(run)).export(tmp_path / "export")
    expected = SentenceTransformer(str(tmp_path / "export")).encode([*TEXTS, LONG * 2])
    np.testing.assert_allclose(ours.embed([*TEXTS, LONG * 2]), expected, atol=1e-4)


def test_published_tagger():
    ours, name = plm_jax.load("dslim/bert-base-NER"), "dslim/bert-base-NER"
    compare_tags(ours, name, [sentence.split() for sentence in SENTENCES])
    pipeline = transformers.pipeline("ner", name, aggregation_strategy="first")
    for sentence, found in zip(SENTENCES, ours.predict(SENTENCES), strict=True):
        expected = [(each["entity_group"], each["start"], each["end"]) for each in pipeline(sentence)]
        assert [(each["type"], each["start"], each["end"]) for each in found["entities"]] == expected


def test_published_classifier_ranker_and_reader(request):
    if not request.config.getoption("full"):
        pytest.skip("needs --full")
    for name, compare, inputs in (
        ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", compare_sequences, TEXTS),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", compare_sequences, PAIRS),
        ("distilbert/distilbert-base-cased-distilled-squad", compare_spans, QUESTIONS),
    ):
        compare(plm_jax.load(name), name, inputs)


def test_a_sentence_encoder_embeds_as_its_pooling_files_say():
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", [*TEXTS, LONG * 9]
    encoded = transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, truncation=True, max_length=256)
    encoded = encoded.convert_to_tensors("pt")
    with torch.no_grad():
        sums = (transformers.AutoModel.from_pretrained(name)(**encoded)[0] * encoded.attention_mask[..., None]).sum(1)
    np.testing.assert_allclose(plm_jax.load(name).embed(texts), torch.nn.functional.normalize(sums), atol=1e-5)


ANSWERS = st.lists(st.sampled_from(["the", "A", "cat", "Cat's", "dog,", "-", "1.5", "é"]), max_size=4).map(" ".join)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(ANSWERS.map("{} owl".format), min_size=1, max_size=3), ANSWERS | ANSWERS.map("{} owl".format))
def test_exact_match_and_f1_are_squads(golds, found):
    record = Record(None, "", label=[{"text": gold} for gold in golds])
    figures = Span(None, None, None, None).score([record], [{"answer": found}])
    expected = squad({"prediction_text": found, "id": "1"}, {"answers": {"text": golds}, "id": "1"})
    assert figures == pytest.approx({name: value.item() / 100 for name, value in expected.items()})
