"""Times a training step beside transformers on PyTorch, in one run.

    python bench/step.py --peer PYTHON_WITH_TORCH [--method gpt] [--precision float32]

Both sides train the paper's network on full rows: vocabulary 30,522, length 128, dropout 0.1, 15% targets, AdamW.
The peer has our precision and our allocator setting. It runs with and without torch.compile, and its better result
counts.
"""

import argparse
import json
import re
import sys
import time

from turns import in_turns, peak_command, serve, share_our_allocator

VOCABULARY, LENGTH, TURNS = 30_522, 128, 4
CASES = {"mini": {"layers": 4, "width": 256, "rows": 32}, "base": {"layers": 12, "width": 768, "rows": 8}}


def turns_of(side, settings):
    """A turn is at least two steps and two seconds. The first also compiles, and lets the heap settle."""
    step = {"ours": ours, "peer": peer}[side](**settings)
    for _ in range(2):
        step()
    while True:
        began, steps = time.perf_counter(), 0
        while steps < 2 or time.perf_counter() - began < 2:
            step()
            steps += 1
        yield steps * settings["rows"] * settings.get("length", LENGTH)


def spellings(count):
    """Of real English words, since ELMo's time depends on their lengths."""
    from pydoc_data.topics import topics

    import numpy as np

    words = [word.encode()[:48] for word in re.findall(r"\w+|\S", topics["specialnames"])[:count]]
    return np.array([[258, *word, 259] + [260] * (48 - len(word)) for word in words], np.int16)


def our_objective(method, layers, width, rows, precision, length=LENGTH, vocabulary=VOCABULARY, settings=None):
    from plm_jax.config import load_config
    from plm_jax.data.tokenizer import Vocabulary
    from plm_jax.kernels import choose_compute
    from plm_jax.machine import this_machine
    from plm_jax.models.architecture import Architecture
    from plm_jax.objective import resolve

    overrides = {"model.layers": layers, "model.width": width, "hardware.precision": precision}
    overrides |= {"objective.generator_share": 0.25} if method == "electra" else {}
    overrides |= {"seq_len": length, "batch_size": rows, "optimizer.name": "adamw"} | (settings or {})
    config = load_config(method, overrides).config
    arch = Architecture.of(config.model, vocabulary + 256 * (method == "elmo"), length)
    compute = choose_compute(config, arch, this_machine(), train=True)
    kind, settings = resolve(config.objective)
    return config, kind(settings, arch, Vocabulary(vocabulary, 0, 2, 3, 4, 1, special=(0, 1, 2, 3, 4)), compute)


def ours(**case):
    from plm_jax import heap

    heap.keep_freed_memory()
    import jax
    import numpy as np

    from plm_jax import hardware
    from plm_jax.machine import this_machine
    from plm_jax.memory import Footprint
    from plm_jax.optim import optimizer
    from plm_jax.sharding import make_mesh, put_batch
    from plm_jax.step import Trainer

    config, objective = our_objective(**case)
    arch, compute, vocabulary = objective.arch, objective.compute, objective.vocabulary.size
    rows, length = config.batch_size, config.seq_len
    each = Footprint(arch, compute, this_machine(), config.hardware).micro_batch(length, rows)
    shape = hardware.split(each, rows).rows(rows).shape
    rng, mesh = np.random.default_rng(0), make_mesh()
    ids, seeds = rng.integers(5, vocabulary, (*shape, length), np.int32), rng.integers(0, 2**32, shape, np.uint32)
    ids[..., 0], ids[..., -1] = 2, 3
    fields = {"ids": ids, "segments": np.ones_like(ids), "seeds": seeds, "mask_seeds": seeds}
    fields |= {"spellings": spellings(ids.size).reshape(*ids.shape, -1)} if arch.bilm else {}
    batch = put_batch({"text": fields}, mesh)
    trainer = Trainer(objective, optimizer(config.optimizer, compute.dtype, arch.layers), mesh, batch)
    compiling, state = trainer.compile(), trainer.initial_state(0)
    compiling.result()

    def step(wait=True):
        nonlocal state
        state, outcome = trainer.step(state, batch, np.float32(1e-4), np.float32(0))
        heap.release_gaps()
        if wait:
            jax.block_until_ready((state, outcome))

    return step


def peer(method, layers, width, rows, precision, compiled, length=LENGTH, vocabulary=VOCABULARY, settings=None):
    """`compiled` may be a backend of torch.compile."""
    share_our_allocator()
    import step_peer
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = torch.randint(5, vocabulary, (rows, length), device=device)
    model = getattr(step_peer, method)(layers, width, ids, vocabulary, **settings or {}).to(device).train()
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model, backend=compiled if callable(compiled) else "inductor") if compiled else model

    def step(wait=True):
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            loss = forward()
        loss.backward()
        adamw.step()
        adamw.zero_grad()
        if wait:
            loss.item()

    return step


def command(python, side, **settings):
    return [python, __file__, "--one", json.dumps([side, settings])]


def best_precision():
    from plm_jax.machine import this_machine

    return this_machine().dtype


def peers(python, case):
    return [command(python, "peer", **{"precision": best_precision()} | case, compiled=each) for each in (False, True)]


def compare(python, case):
    """Tokens a second, ours and the peer's at its best; and our share of the peak."""
    case = {"precision": best_precision()} | case
    commands = [command(sys.executable, "ours", **case), peak_command(case["precision"]), *peers(python, case)]
    own, peak, *theirs = in_turns(commands, TURNS)
    print(
        f"{case}: {own:,.0f}; {theirs[0]:,.0f}, compiled {theirs[1]:,.0f}; {peak / 1e9:,.0f} GFLOP/s", file=sys.stderr
    )
    return own, max(theirs), own * our_objective(**case)[1].flops(case.get("length", LENGTH)) / peak


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--peer", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], help="by default, bfloat16 if it is native")
    parser.add_argument("--method", choices=["roberta", "electra", "gpt", "elmo"], default="roberta")
    parser.add_argument("--size", choices=list(CASES), help="only this one")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        serve(turns_of(*json.loads(options.one)))
        return

    print("| Model | plm-jax, tokens/s | transformers, tokens/s | Ratio | Of the peak |\n" + "|---" * 5 + "|")
    for name in [options.size] if options.size else CASES:
        case = CASES[name] | {"method": options.method} | ({"layers": 2} if options.method == "elmo" else {})
        own, theirs, share = compare(options.peer, case | {"precision": options.precision or best_precision()})
        print(
            f"| {name}, batch {case['rows']} | {own:,.0f} | {theirs:,.0f} | {own / theirs:.2f} | {share:.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
