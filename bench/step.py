"""Times a training step beside transformers on PyTorch, in one run.

    python bench/step.py --peer PYTHON_WITH_TORCH [--method gpt] [--precision float32]

Both sides train the paper's network on full rows: vocabulary 30,522, length 128, dropout 0.1, 15% targets, AdamW.
Each measurement has a process to itself. The peer is tried in both precisions, with our allocator setting and with
torch.compile, and its best result counts.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

VOCABULARY, LENGTH = 30_522, 128
CASES = {"mini": {"layers": 4, "width": 256, "rows": 32}, "base": {"layers": 12, "width": 768, "rows": 8}}


def tokens_per_second(step, tokens, seconds):
    """The median over at least five steps, after three that compile and warm up."""
    for _ in range(3):
        step()
    times = []
    while len(times) < 5 or sum(times) < seconds:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return tokens / statistics.median(times)


def spellings(count):
    """Of real English words, since ELMo's time depends on their lengths."""
    from pydoc_data.topics import topics

    import numpy as np

    words = [word.encode()[:48] for word in re.findall(r"\w+|\S", topics["specialnames"])[:count]]
    return np.array([[258, *word, 259] + [260] * (48 - len(word)) for word in words], np.int16)


def ours(method, layers, width, rows, precision, length=LENGTH, vocabulary=VOCABULARY, seconds=20, settings=None):
    from plm_jax import heap

    heap.keep_freed_memory()
    import jax
    import numpy as np

    from plm_jax import hardware
    from plm_jax.config import load_config
    from plm_jax.data.tokenizer import Vocabulary
    from plm_jax.kernels import choose_compute
    from plm_jax.machine import this_machine
    from plm_jax.memory import Footprint
    from plm_jax.models.architecture import Architecture
    from plm_jax.objective import resolve
    from plm_jax.optim import optimizer
    from plm_jax.sharding import make_mesh, put_batch
    from plm_jax.step import Trainer

    overrides = {"model.layers": layers, "model.width": width, "hardware.precision": precision}
    overrides |= {"objective.generator_share": 0.25} if method == "electra" else {}
    overrides |= {"seq_len": length, "batch_size": rows, "optimizer.name": "adamw"} | (settings or {})
    config = load_config(method, overrides).config
    arch = Architecture.of(config.model, vocabulary + 256 * (method == "elmo"), length)
    compute = choose_compute(config, arch, this_machine(), train=True)
    kind, settings = resolve(config.objective)
    objective = kind(settings, arch, Vocabulary(vocabulary, 0, 2, 3, 4, 1, special=(0, 1, 2, 3, 4)), compute)

    each = Footprint(arch, compute, this_machine(), config.hardware).micro_batch(length, rows)
    shape = hardware.split(each, rows).rows(rows).shape
    rng, mesh = np.random.default_rng(0), make_mesh()
    ids, seeds = rng.integers(5, vocabulary, (*shape, length), np.int32), rng.integers(0, 2**32, shape, np.uint32)
    ids[..., 0], ids[..., -1] = 2, 3
    fields = {"ids": ids, "segments": np.ones_like(ids), "seeds": seeds, "mask_seeds": seeds}
    fields |= {"spellings": spellings(ids.size).reshape(*ids.shape, -1)} if method == "elmo" else {}
    batch = put_batch({"text": fields}, mesh)
    trainer = Trainer(objective, optimizer(config.optimizer, compute.dtype, layers), mesh, batch)
    state = trainer.initial_state(0)

    def step():
        nonlocal state
        state, outcome = trainer.step(state, batch, np.float32(1e-4), np.float32(0))
        heap.release_gaps()
        jax.block_until_ready((state, outcome))

    peak = this_machine().peak_flops(compute.dtype)
    rate = tokens_per_second(step, rows * length, seconds)
    print(f"{rate * objective.flops(length) / peak:.0%} of the peak of {peak / 1e9:,.0f} GFLOP/s", file=sys.stderr)
    return rate


def peer(
    method,
    layers,
    width,
    rows,
    precision,
    compiled,
    allocator,
    length=LENGTH,
    vocabulary=VOCABULARY,
    seconds=20,
    settings=None,
):
    if allocator:  # the setting that we use helps PyTorch too
        import runpy

        runpy.run_path(str(Path(__file__).parents[1] / "plm_jax/heap.py"))["keep_freed_memory"]()
    import step_peer
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = torch.randint(5, vocabulary, (rows, length), device=device)
    model = getattr(step_peer, method)(layers, width, ids, vocabulary, **settings or {}).to(device).train()
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model) if compiled else model

    def step():
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = forward()
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        loss.item()

    return tokens_per_second(step, rows * length, seconds)


def measure(python, side, **settings):
    command = [python, __file__, "--one", json.dumps([side, settings])]
    result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
    rate = float(result.stdout.split()[-1])
    print(f"{side} {settings}: {rate:,.0f}", file=sys.stderr)
    return rate


def best_peer(python, case, precision):
    """Changes one setting at a time, and keeps each change that helps."""
    best = {"precision": precision or "float32", "compiled": False, "allocator": True}
    rate = measure(python, "peer", **case, **best)
    for change in [{"precision": "bfloat16"}] * (not precision) + [{"allocator": False}, {"compiled": True}]:
        if (changed := measure(python, "peer", **case, **best | change)) > rate:
            rate, best = changed, best | change
    return rate, best


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="both sides; otherwise each one's best")
    parser.add_argument("--method", choices=["roberta", "electra", "gpt", "elmo"], default="roberta")
    parser.add_argument("--size", choices=list(CASES), help="only this one")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        side, settings = json.loads(options.one)
        print({"ours": ours, "peer": peer}[side](**settings))
        return

    print("| Model | plm-jax, tokens/s | transformers, tokens/s | Ratio | The peer's best settings |")
    print("|---" * 5 + "|")
    for name in [options.size] if options.size else CASES:
        case = CASES[name] | {"method": options.method} | ({"layers": 2} if options.method == "elmo" else {})
        own = measure(sys.executable, "ours", **case, precision=options.precision or "auto")
        rate, best = best_peer(options.peer, case, options.precision)
        described = ", ".join(value if key == "precision" else key for key, value in best.items() if value)
        print(
            f"| {name}, batch {case['rows']} | {own:,.0f} | {rate:,.0f} | {own / rate:.2f} | {described} |", flush=True
        )


if __name__ == "__main__":
    main()
