"""Running one input through both libraries."""

import jax
import numpy as np
import torch
import transformers

TEXTS = [
    "The quick brown fox doesn't jump over Mr. O'Neill's 3.5 dogs. Unbelievably, it sleeps!",
    "北京是中国的首都。上海很大！これはペンです。한국어도 됩니다.",
    "Привет, мир. Straße ＡＢＣ naïve e\u0301 Việt 😀 हिन्दी ภาษาไทย",
    "Two  spaces,\ta tab, and_under-scores (x2).",
]


def load_whole(folder, auto=transformers.AutoModelForMaskedLM):
    """Loads with an Auto class, and insists that no weight was left random."""
    network, report = auto.from_pretrained(folder, output_loading_info=True, dtype=torch.float32)
    assert not report["missing_keys"]
    assert not report["mismatched_keys"]
    return network.eval()


def inputs(tokenizer, length):
    """A row of the full length, a padded one, and a padded pair."""
    rows = [tokenizer(" ".join(TEXTS * 40), truncation=True, max_length=length), tokenizer(TEXTS[0])]
    rows.append(tokenizer(TEXTS[3], "The cat purrs."))
    assert len(rows[0]["input_ids"]) == length
    return tokenizer.pad(rows, return_tensors="pt")


def largest_difference(ours, network, batch):
    """Of the logits, or of the last vectors if there is no head, over up to 96 real tokens of each row."""
    ids, mask = batch["input_ids"].numpy(), batch["attention_mask"].numpy()
    types = batch["token_type_ids"].numpy() if "token_type_ids" in batch else None
    picked = np.stack([np.linspace(0, count - 1, 96).astype(int) for count in mask.sum(axis=1)])

    def forward(module):
        if "token_head" in ours.params:
            return module.token_logits(ids, mask, picked, types)
        return module.backbone(ids, mask, types=types, picked=picked)

    found = jax.jit(lambda params: ours.objective().apply({"params": params}, method=forward))(ours.params)
    with torch.no_grad():
        expected = network(**batch)[0].numpy()[np.arange(len(ids))[:, None], picked]
    return float(np.abs(found - expected).max())
