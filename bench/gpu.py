"""Checks the attention kernel of one GPU, and times training steps on it beside transformers.

    python bench/gpu.py --peer PYTHON_WITH_TORCH [CASE ...]

Both sides train on full rows in bfloat16 with AdamW, without attention dropout unless the case's name says so. Each
measurement has a process to itself. The peer runs with and without torch.compile, and its better result counts.
"""

import argparse
import subprocess
import sys

from step import command
from turns import in_turns

BASE = {"method": "roberta", "layers": 12, "width": 768, "rows": 128, "length": 512}
GPT2 = BASE | {"method": "gpt", "rows": 32, "length": 1024, "vocabulary": 50_257}
PLAIN = {"model.attention_dropout": 0}, {"attention_probs_dropout_prob": 0}
NO_DROPOUT = {"model.style": "gpt2", "model.dropout": 0}, dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
CASES = {  # the shape, our settings, and the peer's if it runs
    "bert-base": (BASE, *PLAIN),
    "bert-large": (BASE | {"layers": 24, "width": 1024, "rows": 48}, *PLAIN),
    "gpt2": (GPT2, *NO_DROPOUT),
    "bert-base-attention-dropout": (BASE | {"rows": 64}, {}, None),
    "modern-muon": (BASE | {"method": "fast"}, {"optimizer.name": "muon"}, None),
}


def measure(python, side, **settings):
    """Alone, since JAX takes most of a GPU's memory."""
    return in_turns([command(python, side, **settings)], 1)[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default all")
    options = parser.parse_args()
    subprocess.run([sys.executable, "-c", "from plm_jax.cli import main; main()", "doctor"], check=True)

    print("\n| Case | Rows | plm-jax, tokens/s | transformers | With torch.compile | Ratio |\n" + "|---" * 6 + "|")
    for name in options.cases or CASES:
        shape, ours, theirs = CASES[name]
        common = shape | {"precision": "bfloat16"}
        own, cells = measure(sys.executable, "ours", **common, settings=ours), " | | "
        if theirs:
            rates = [measure(options.peer, "peer", **common, compiled=c, settings=theirs) for c in (0, 1)]
            cells = f"{rates[0]:,.0f} | {rates[1]:,.0f} | {own / max(rates):.2f}"
        print(f"| {name} | {shape['rows']} x {shape['length']} | {own:,.0f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
