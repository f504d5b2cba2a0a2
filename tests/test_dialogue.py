"""ReplDisc's examples and loss, files of conversations, and what the result is used for."""

import json

import numpy as np
import pytest
from scipy import special

import plm_jax
from plm_jax.data.columns import Needs
from plm_jax.data.records import in_memory
from plm_jax.data.turns import Turn, as_turns, role_numbers
from plm_jax.errors import UserError
from plm_jax.objectives.masking import Examples
from plm_jax.settings import Reading

from support import batch_at, experiment, make_conversations, on_module, plm, started, terms_of, write_jsonl


@pytest.fixture(scope="module")
def chats(small, tmp_path_factory):
    path = write_jsonl(tmp_path_factory.mktemp("chats") / "chats.jsonl", make_conversations(600))
    return small | {"data.train": path, "model.dropout": 0, "seq_len": 48}


def test_the_loss_equals_a_hand_calculation(chats):
    setup = experiment(chats | {"objective.locate_weight": 2}, "dialogue")
    params, batch = started(setup)
    fields, head = batch["conversations"], params["repldisc_head"]["scorer"]
    ids = np.asarray(setup.objective.mask(fields, Examples.packed(fields["seeds"], fields["segments"]), train=True).ids)
    words = params["backbone"]["embeddings"]["words"]["embedding"][ids]
    words += sum(params["speakers"][name]["embedding"][fields[name]] for name in ("turns", "roles"))
    x = on_module(setup.objective, params, lambda m, words: m.backbone(ids, fields["segments"], words=words), words)
    x = x @ head["dense"]["kernel"] + head["dense"]["bias"]
    scores = (x * special.ndtr(x) @ head["out"]["kernel"] + head["out"]["bias"])[..., 0]
    losses, located = [], []
    for row, slot in np.argwhere(fields["judged"]):
        own, turns = fields["segments"][row] == slot + 1, fields["turns"][row]
        odds = {turn: np.exp(scores[row, own & (turns == turn)].mean()) for turn in set(turns[own])}
        chance = (mean := np.mean(list(odds.values()))) / (1 + mean)
        losses.append(-np.log(chance if fields["replaced"][row, slot] else 1 - chance))
        located += [-np.log(odds[turn] / sum(odds.values())) for turn in set(turns[own & fields["foreign"][row]])]
    found = terms_of(setup.objective, params, batch)
    assert (found["repldisc"], found["locate"]) == pytest.approx((np.mean(losses), np.mean(located)), rel=1e-4)
    assert found["loss"] == pytest.approx(found["mlm"] + found["repldisc"] + 2 * found["locate"])


@pytest.mark.parametrize("donors", ["any", "same-length"])
def test_only_the_utterance_differs_and_it_comes_from_another_conversation_of_the_batch(small, tmp_path, donors):
    rng = np.random.default_rng(0)
    records = [
        {
            "messages": [
                {"role": "ab"[t % 2], "content": f"{n}-{t}" + " x" * rng.integers(12)}
                for t in range(rng.integers(1, 9))
            ]
        }
        for n in range(400)
    ]
    own = small | {"data.train": write_jsonl(tmp_path / "a.jsonl", records), "objective.donors": donors, "seq_len": 40}

    def drawn(rate):
        setup = experiment(own | {"objective.replace_rate": rate, "batch_size": 200}, "dialogue")
        fields, found = {name: x[0] for name, x in batch_at(setup, 1)["conversations"].items()}, {}
        for row, slot in np.argwhere(fields["present"]):
            tokens = fields["segments"][row] == slot + 1
            texts = setup.corpus.tokenizer.decode(fields["ids"][row, tokens][1:-1]).split("[SEP]")
            layout = sorted(set(zip(fields["turns"][row, tokens], fields["roles"][row, tokens], strict=True)))
            found[fields["seeds"][row, slot]] = (
                texts,
                layout,
                fields["replaced"][row, slot],
                fields["judged"][row, slot],
            )
        return found

    intact, mixed, gaps = drawn(0), drawn(0.5), []
    batch = {int(texts[0].partition("-")[0]) for texts, *_ in intact.values()}
    for seed, (texts, layout, replaced, judged) in mixed.items():
        originals, original_layout, *_ = intact[seed]
        changes = [(old, new) for old, new in zip(originals, texts, strict=True) if old != new]
        assert (layout, len(changes), judged) == (original_layout, replaced, len(texts) > 1)
        for old, new in changes:
            assert int(new.partition("-")[0]) in batch - {int(old.partition("-")[0])}
            gaps.append(abs(old.count("x") - new.count("x")))
    assert len(gaps) / sum(judged for *_, judged in mixed.values()) == pytest.approx(0.5, abs=0.1)
    assert (np.mean(gaps) < 1.5) == (donors == "same-length")


def test_chat_and_schema_guided_files_give_the_same_conversations(small, tmp_path):
    records, speakers = make_conversations(40), {"user": "USER", "assistant": "SYSTEM"}
    guided = [
        {
            "dialogue_id": "1",
            "services": ["a"],
            "turns": [
                {"frames": [], "speaker": speakers[m["role"]], "utterance": m["content"]} for m in each["messages"]
            ],
        }
        for each in records
    ]
    (tmp_path / "guided.json").write_text("\ufeff" + json.dumps(guided, indent=2), "utf-8", newline="\r\n")
    files = write_jsonl(tmp_path / "chat.jsonl", records), tmp_path / "guided.json"
    first, second = (experiment(small | {"data.train": file}, "dialogue").corpus.identity() for file in files)
    assert first == second

    write_jsonl(tmp_path / "bad.jsonl", [*records[:2], {"messages": [{"content": "Who speaks?"}]}])
    with pytest.raises(UserError, match="line 3: a turn has content"):
        experiment(small | {"data.train": tmp_path / "bad.jsonl"}, "dialogue")
    with pytest.raises(UserError, match="line 1: this is no conversation"):
        experiment(small, "dialogue")
    with pytest.raises(UserError, match="a batch needs two or more"):
        experiment(small | {"data.train": files[0], "batch_size": 1}, "dialogue")


def test_a_folder_that_takes_in_the_test_set_is_refused(small, tmp_path):
    for seed, name in enumerate(("train", "dev")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "schema.json").write_text('[{"service_name": "a", "slots": []}]')
        write_jsonl(tmp_path / name / "1.jsonl", [*make_conversations(9, seed), {"messages": []}])
    corpus = experiment(small | {"data.train": tmp_path / "train", "data.held_out": 0}, "dialogue").corpus
    assert len(corpus.train["examples"]) == 9
    with pytest.raises(UserError, match="takes in dev"):
        experiment(small | {"data.train": tmp_path}, "dialogue")


def test_a_column_is_taken_for_conversations_only_if_it_holds_them():
    def texts(record):
        return [each.text for each in in_memory([record | {"label": "a"}], Reading(), Needs(("label",)))]

    assert texts({"title": "Chat 1", "messages": str([{"role": "user", "content": "Hello"}])}) == ["Hello"]
    with pytest.raises(UserError, match="not clear which column"):
        texts({"transcript": "Hello", "turns": 3})


def test_roles_and_contents():
    messages = [
        {"role": "System", "content": "Be brief."},
        {"role": "Ann", "content": [{"type": "text", "text": "Look\nhere"}, {"type": "image_url"}]},
        {"role": "assistant", "content": None, "tool_calls": []},
        {"from": "gpt", "value": "Yes"},
    ]
    turns = as_turns(json.dumps(messages), "")
    assert turns == (Turn("system", "Be brief."), Turn("ann", "Look here"), Turn("gpt", "Yes"))
    assert role_numbers(turns) == [2, 0, 1]


@pytest.mark.slow
def test_the_result_scores_coherence_and_fine_tunes(chats, tmp_path):
    changes = {"steps": 900, "batch_size": 32, "optimizer.lr": 5e-3, "log.every": 100}
    model = plm_jax.load(run := plm_jax.train("dialogue", **chats | changes, out=tmp_path / "run"))
    assert model.evaluate()["repldisc_accuracy"] > 0.7

    cat = [{"role": ("user", "assistant")[turn % 2], "content": "The cat purrs"} for turn in range(4)]
    mixed = [*cat[:3], {"role": "assistant", "content": "The owl hoots"}]
    result = plm(
        "predict",
        run,
        write_jsonl(tmp_path / "new.jsonl", [{"messages": own} for own in (cat, mixed, cat * 9 + mixed)]),
    )
    good, bad, long = map(json.loads, result.stdout.splitlines())
    assert good["coherence"] > 0.5 > max(bad["coherence"], long["coherence"])
    assert bad["least_fitting"] == long["least_fitting"] == "The owl hoots"
    assert model.predict([mixed])[0] == bad | {"coherence": pytest.approx(bad["coherence"], abs=1e-5)}

    # The label is who spoke, which the words do not tell.
    labelled = [
        {"messages": [{"role": role, "content": each["messages"][0]["content"]}], "label": role}
        for each in make_conversations(60)
        for role in ("user", "assistant")
    ]
    data = {"train": write_jsonl(tmp_path / "roles.jsonl", labelled), "held_out": 0.2}
    tuned = plm_jax.load(plm_jax.train("classify", init=run, data=data, steps=80, out=tmp_path / "task"))
    assert tuned.evaluate()["accuracy"] == 1
    with pytest.raises(UserError, match="no class for a task on turns and roles"):
        tuned.export(tmp_path / "export")
