"""The encoder-decoder against transformers' BART."""

import numpy as np
import pytest
import torch
import transformers

import plm_jax
from plm_jax.models.transformer import Compute, Encoder, Memory

from reference import TEXTS, inputs, load_whole
from support import write_scenes


@pytest.fixture(scope="module")
def bart(request, tmp_path_factory):
    if request.config.getoption("full"):
        return "facebook/bart-base"
    sizes = {"layers": 3, "attention_heads": 2, "ffn_dim": 40}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    torch.manual_seed(0)
    network = transformers.BartForConditionalGeneration(
        transformers.BartConfig(d_model=32, max_position_embeddings=64, **sizes)
    )
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    network.save_pretrained(folder := tmp_path_factory.mktemp("bart"))
    transformers.AutoTokenizer.from_pretrained("FacebookAI/roberta-base").save_pretrained(folder)
    return str(folder)


def largest_difference(ours, folder):
    """On padded rows, with targets of other lengths than their sources."""
    tokenizer, arch = transformers.AutoTokenizer.from_pretrained(folder), ours.objective().arch
    source, target = inputs(tokenizer, 64), tokenizer([TEXTS[3], TEXTS[0], "Yes."], padding=True, return_tensors="pt")
    with torch.no_grad():
        network = load_whole(folder, transformers.AutoModelForSeq2SeqLM)
        expected = network(**source, decoder_input_ids=target["input_ids"]).logits.numpy()
    ids, mask, targets, real = (
        own[name].numpy() for own in (source, target) for name in ("input_ids", "attention_mask")
    )
    table = ours.params["backbone"]["embeddings"]["words"]["embedding"]
    memory = Memory(Encoder(arch, Compute()).apply({"params": ours.params["backbone"]}, ids, mask), mask)
    x = Encoder(arch.decoder(), Compute()).apply(
        {"params": ours.params["decoder"]}, targets, real, words=table[targets], memory=memory
    )
    return np.abs(x @ table.T - expected)[real > 0].max()


def test_barts_logits(bart):
    print(f"\nBART: largest difference {(difference := largest_difference(plm_jax.load(bart), bart)):.1e}")
    assert difference < 1e-3


def test_km_bart_starts_from_bart_and_exports_as_it(bart, tmp_path):
    settings = write_scenes(tmp_path, 20) | {"steps": 2, "batch_size": 4, "optimizer.lr": 1e-4, "seq_len": 16}
    ours = plm_jax.load(plm_jax.train("km-bart", init=bart, **settings, out=tmp_path / "run"))
    before, after = (
        own.params["decoder"]["transformer"]["layer_1"]["cross"]["value"]["kernel"]
        for own in (plm_jax.load(bart), ours)
    )
    assert 0 < np.abs(after - before).max() < 1e-3
    ours.export(tmp_path / "export")
    assert largest_difference(ours, tmp_path / "export") < 1e-3
