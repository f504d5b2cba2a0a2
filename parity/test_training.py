"""The losses of a real run, beside PyTorch's from the same weights on the same batches."""

import numpy as np
import pytest
import torch
import transformers

import plm_jax
from plm_jax.objectives.masking import Examples
from plm_jax.optim import learning_rate

from reference import load_whole
from support import batch_at, experiment, losses

STEPS = 20


def unpacked(setup, step):
    """Our batch as transformers takes it: each document or pair in a padded row of its own, under our masks."""
    (fields,) = ({name: array[0] for name, array in own.items()} for own in batch_at(setup, step).values())
    segments, pairs = fields["segments"], "labels" in fields
    examples = (
        Examples.packed(fields["seeds"], segments) if pairs else Examples.rows(fields["mask_seeds"], segments.shape[1])
    )
    masked = setup.objective.mask(fields, examples, train=True)
    labels = np.full(segments.shape, -100)
    np.put_along_axis(labels, np.asarray(masked.picked), np.where(masked.used, masked.targets, -100), axis=1)

    places = [(row, segment) for row in range(len(segments)) for segment in range(1, segments[row].max() + 1)]

    def padded(array, value):
        parts = [torch.tensor(np.asarray(array)[row, segments[row] == segment]).long() for row, segment in places]
        return torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=value)

    batch = {"input_ids": padded(masked.ids, setup.corpus.tokenizer.vocabulary.pad), "labels": padded(labels, -100)}
    batch["attention_mask"] = padded(segments > 0, 0)
    if pairs:
        batch["token_type_ids"] = padded(fields["types"], 0)
        batch["next_sentence_label"] = torch.tensor(
            [int(fields["labels"][row, segment - 1]) for row, segment in places]
        )
    return batch


def test_twenty_steps(model, text, tmp_path, request):
    if "MiniLM" in model:
        pytest.skip("its token head would start from other random weights")
    is_bert = transformers.AutoConfig.from_pretrained(model).model_type == "bert"
    overrides = {"init": model, "data.train": text, "steps": STEPS, "batch_size": 4, "seq_len": 48, "log.every": 1}
    overrides |= {"model.dropout": 0, "hardware.precision": "float32", "optimizer.warmup": 0.2, "data.held_out": 0.03}
    overrides |= {"optimizer.lr": 2e-5 if request.config.getoption("full") else 3e-3, "optimizer.weight_decay": 0.1}
    preset = "bert" if is_bert else "continue"
    found = losses(plm_jax.train(preset, **overrides, out=tmp_path / "run"))

    setup = experiment(overrides, preset)
    settings = setup.config.optimizer
    network = load_whole(model, transformers.AutoModelForPreTraining if is_bert else transformers.AutoModelForMaskedLM)
    groups = [
        {"params": [p for p in network.parameters() if (p.ndim == 2) == decayed], "weight_decay": 0.1 * decayed}
        for decayed in (True, False)
    ]
    adamw = torch.optim.AdamW(groups, betas=(settings.beta1, settings.beta2), eps=settings.eps)
    expected = []
    for step in range(1, STEPS + 1):
        loss = network(**unpacked(setup, step)).loss
        loss.backward()
        if settings.clip:
            torch.nn.utils.clip_grad_norm_(network.parameters(), settings.clip)
        for group in adamw.param_groups:
            group["lr"] = learning_rate(settings, step, STEPS)
        adamw.step()
        adamw.zero_grad()
        expected.append(loss.item())
    print(f"\n{model}: losses differ by at most {np.abs(np.subtract(found, expected)).max():.1e}")
    assert found == pytest.approx(expected, abs=1e-3)
