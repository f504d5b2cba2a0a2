"""ELECTRA and GPT against transformers, and ELMo against its authors' outputs."""

import json
import math
import os
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
import torch
import transformers

import plm_jax

from reference import TEXTS, inputs, largest_difference, load_whole

PUBLISHED = {"gpt2": "openai-community/gpt2", "openai-gpt": "openai-community/openai-gpt"}
SIZES = {"model.layers": 2, "model.width": 32, "model.heads": 2, "tokenizer.vocab_size": 400, "seq_len": 32}
SCHEDULE = {"batch_size": 12, "steps": 60, "optimizer.lr": 0.01, "optimizer.warmup": 0.1, "data.held_out": 0.1}


def saved_with_noise(network, tokenizer, folder):
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def discriminator_difference(ours, folder):
    batch = inputs(transformers.AutoTokenizer.from_pretrained(folder), 64)
    ids, mask, types = (batch[name].numpy() for name in ("input_ids", "attention_mask", "token_type_ids"))
    found = ours.objective().apply(
        {"params": ours.params}, method=lambda m: m.discriminator_head(m.backbone(ids, mask, types=types))
    )
    with torch.no_grad():
        expected = load_whole(folder, transformers.AutoModelForPreTraining)(**batch).logits.numpy()
    return np.abs(found - expected)[mask > 0].max()


def test_electras_two_networks_import(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    torch.manual_seed(0)
    folders = []
    for kind, width in (transformers.ElectraForPreTraining, 48), (transformers.ElectraForMaskedLM, 16):
        sizes = {"hidden_size": width, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 40}
        folders.append(
            saved_with_noise(
                kind(transformers.ElectraConfig(embedding_size=24, **sizes)), tokenizer, tmp_path / str(width)
            )
        )
    differences = [discriminator_difference(plm_jax.load(folders[0]), folders[0])]
    differences.append(largest_difference(plm_jax.load(folders[1]), load_whole(folders[1]), inputs(tokenizer, 64)))
    print(f"\nELECTRA: largest differences {differences[0]:.1e} and {differences[1]:.1e}")
    assert max(differences) < 1e-4


@pytest.mark.slow
def test_electras_two_networks_and_its_tasks_export(text, tmp_path):
    from support import make_records, write_jsonl

    run = plm_jax.train(
        "electra", data={"train": text}, model={"embedding_width": 16}, out=tmp_path / "run", **SIZES | SCHEDULE
    )
    (ours := plm_jax.load(run)).export(folder := tmp_path / "export")
    assert discriminator_difference(ours, folder) < 1e-4
    expected = transformers.pipeline("fill-mask", folder / "generator")("The dog [MASK] in the garden.")
    (found,) = ours.fill_mask("The dog [MASK] in the garden.")
    assert {fill["id"]: fill["score"] for fill in found} == pytest.approx(
        {e["token"]: e["score"] for e in expected}, abs=1e-5
    )

    labelled = write_jsonl(tmp_path / "a.jsonl", make_records("classify", 100))
    tuned = plm_jax.load(plm_jax.train("classify", init=run, data={"train": labelled}, steps=30, out=tmp_path / "task"))
    tuned.export(tmp_path / "classifier")
    (expected,) = transformers.pipeline("text-classification", tmp_path / "classifier", top_k=None)(["The owl hoots"])
    assert tuned.predict(["The owl hoots"])[0]["scores"] == pytest.approx(
        {e["label"]: e["score"] for e in expected}, abs=1e-4
    )


@pytest.fixture(scope="module", params=[*PUBLISHED, "trained gpt"])
def decoder(request, text, tmp_path_factory):
    """Ours, and where transformers finds it."""
    kind, folder = request.param, tmp_path_factory.mktemp("decoder")
    if kind not in PUBLISHED:
        run = plm_jax.train(
            "gpt", data={"train": text}, model={"style": kind.split()[1]}, out=folder / "run", **SIZES | SCHEDULE
        )
        plm_jax.load(run).export(folder / "export")
        return plm_jax.load(run, seq_len=128, hardware={"precision": "float32"}), folder / "export"
    name = PUBLISHED[kind]
    if not request.config.getoption("full"):
        torch.manual_seed(0)
        config = transformers.AutoConfig.from_pretrained(name, n_layer=3, n_embd=32, n_head=2)
        network = transformers.AutoModelForCausalLM.from_config(config)
        name = saved_with_noise(network, transformers.AutoTokenizer.from_pretrained(name), folder)
    return plm_jax.load(name, seq_len=128, hardware={"precision": "float32"}), name


def test_logits_greedy_text_and_perplexity(decoder, tmp_path):
    ours, name = decoder
    tokenizer, network = (
        transformers.AutoTokenizer.from_pretrained(name),
        load_whole(name, transformers.AutoModelForCausalLM),
    )
    story = "The owl hoots in the forest. Nobody hears it, except for an old farmer who can't sleep."
    ids = tokenizer(story, return_tensors="pt")["input_ids"]
    assert ours.tokenizer.encode_texts([story])[0].tolist() == ids[0].tolist()
    places = np.arange(ids.shape[1])[None]
    found = jax.jit(lambda p: ours.objective().apply({"params": p}, ids.numpy(), places, places, method="next_logits"))(
        ours.params
    )
    with torch.no_grad():
        expected = network(ids, labels=ids)
    (tmp_path / "story.txt").write_text(story)
    difference, perplexity = (
        np.abs(found - expected.logits[0].numpy()).max(),
        ours.evaluate(tmp_path / "story.txt")["perplexity"],
    )
    print(
        f"\n{name}: largest difference {difference:.1e}, perplexity {perplexity:.4f} and {math.exp(expected.loss):.4f}"
    )
    assert difference < 1e-3
    assert perplexity == pytest.approx(math.exp(expected.loss), rel=1e-4)

    for prompt in "The owl", TEXTS[0]:
        written = network.generate(**tokenizer(prompt, return_tensors="pt"), do_sample=False, max_new_tokens=40)
        assert ours.generate(prompt, tokens=40) == tokenizer.decode(
            written[0], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )


def test_a_decoder_exports_as_it_came(decoder, tmp_path):
    plm_jax.load(decoder[1]).export(tmp_path)
    original, exported = (load_whole(name, transformers.AutoModelForCausalLM) for name in (decoder[1], tmp_path))
    assert type(original) is type(exported)
    assert all(torch.equal(tensor, original.state_dict()[name]) for name, tensor in exported.state_dict().items())


@pytest.mark.skipif(
    "ELMO_FIXTURES" not in os.environ, reason="ELMO_FIXTURES names the test models of AllenNLP and bilm-tf"
)
def test_elmo_gives_its_authors_outputs():
    """Their later sentences start from the state that the one before left."""
    folders = [path.parent for path in Path(os.environ["ELMO_FIXTURES"]).glob("*/lm_weights.hdf5")]
    assert folders
    for folder in folders:
        firsts = [own[0].split() for own in json.loads(next(folder.glob("*sentences.json")).read_text())]
        for number, found in enumerate(plm_jax.load(folder).embed(firsts, pooling="words")):
            expected = np.concatenate(h5py.File(folder / f"lm_embeddings_{number}.hdf5")["0"], axis=-1)
            print(f"\n{folder.name}: largest difference {np.abs(found[-1] - expected).max():.1e}")
            np.testing.assert_allclose(found[-1], expected, atol=1e-5)
