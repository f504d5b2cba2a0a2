"""Checks the attention kernel of one GPU, and times training steps on it beside transformers.

    python bench/gpu.py --peer PYTHON_WITH_TORCH [CASE ...]

Both sides train on full rows in bfloat16 with AdamW, without attention dropout unless the case's name says so. The
peer runs with and without torch.compile, and its better result counts. All programs compile at the same time, and then
each has the GPU to itself. A compiler that times kernels to choose among them is disturbed by the others, so confirm a
close result by running its case alone.
"""

import argparse
import contextlib
import functools
import json
import os
import subprocess
import sys
import time

import step

BASE = {"method": "roberta", "layers": 12, "width": 768, "rows": 128, "length": 512}
GPT2 = BASE | {"method": "gpt", "rows": 32, "length": 1024, "vocabulary": 50_257}
FUSED = {
    "model.attention_dropout": 0,
    "hardware.attention": "cudnn",  # or a failed trial would fall back to XLA
    "hardware.micro_batch": 128,  # the whole batch at once, as the peer has it
}
PLAIN = FUSED, {"attention_probs_dropout_prob": 0}
NO_DROPOUT = (
    FUSED | {"model.style": "gpt2", "model.dropout": 0},
    dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0),
)
CASES = {  # the shape, our settings, and the peer's if it runs
    "bert-base": (BASE, *PLAIN),
    "bert-large": (BASE | {"layers": 24, "width": 1024, "rows": 48}, *PLAIN),
    "gpt2": (GPT2, *NO_DROPOUT),
    "bert-base-attention-dropout": (BASE | {"rows": 64}, {}, None),
    "modern-muon": (BASE | {"method": "fast"}, FUSED | {"optimizer.name": "muon"}, None),
}
SIDES = "ours", "eager", "compiled"
WARM_UP_STEPS, TIMED_STEPS = 5, 20


@functools.cache
def wait_for_the_gpu():
    print("ready", file=sys.__stdout__, flush=True)
    input()


def inductor_then_wait(graph, inputs):
    """torch.compile compiles within the first step, which would go on to take most of the GPU's memory."""
    import torch

    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        compiled = torch._dynamo.lookup_backend("inductor")(graph, inputs)
    wait_for_the_gpu()
    return compiled


def tokens_per_second(name, side):
    shape, ours, theirs = CASES[name]
    common, backend = shape | {"precision": "bfloat16"}, side == "compiled" and inductor_then_wait
    one = (
        step.ours(**common, settings=ours) if side == "ours" else step.peer(**common, compiled=backend, settings=theirs)
    )
    if not backend:
        wait_for_the_gpu()
    for count in WARM_UP_STEPS, TIMED_STEPS:
        began = time.perf_counter()
        for left in reversed(range(count)):
            one(wait=not left)  # as in training, the next step is sent while this one runs
    return TIMED_STEPS * shape["rows"] * shape["length"] / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("cases", nargs="*", choices=list(CASES), metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        with contextlib.redirect_stdout(sys.stderr):
            print(f"{tokens_per_second(*json.loads(options.one)):.0f}", file=sys.__stdout__)
        return

    def start(name, side):
        command = [sys.executable if side == "ours" else options.peer, __file__, "--one", json.dumps([name, side])]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    subprocess.run([sys.executable, "-c", "from plm_jax.cli import main; main()", "doctor"], check=True)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    names = options.cases or CASES
    # Ours go first: they wait with their state on the GPU, and the peer needs the most room.
    programs = {(name, side): start(name, side) for side in SIDES for name in names if side == "ours" or CASES[name][2]}
    for program in programs.values():
        any(line == "ready\n" for line in program.stdout)
    rates = {}
    for key, program in programs.items():
        output, _ = program.communicate("\n")
        if not program.returncode:
            rates[key] = int(output.split()[-1])
            print(*key, rates[key], file=sys.stderr)

    print("\n| Case | Rows | plm-jax, tokens/s | transformers | With torch.compile | Ratio |\n" + "|---" * 6 + "|")
    for name in names:
        ours, *theirs = own = [rates.get((name, side)) for side in SIDES]
        cells = [f"{rate:,}" if rate else "" for rate in own] + [f"{ours / max(theirs):.2f}" if all(own) else ""]
        print(f"| {name} | {CASES[name][0]['rows']} x {CASES[name][0]['length']} | {' | '.join(cells)} |")
    if failed := programs.keys() - rates.keys():
        sys.exit(f"Failed: {sorted(failed)}")


if __name__ == "__main__":
    main()
