"""Times several programs side by side. They stay alive and take turns, so a change in load meets them all."""

import contextlib
import runpy
import subprocess
import sys
import time
from pathlib import Path


def share_our_allocator():
    """The setting that we use helps a peer too. Its environment need not have the package."""
    runpy.run_path(str(Path(__file__).parents[1] / "plm_jax/heap.py"))["keep_freed_memory"]()


def serve(turns):
    """In each program. `turns` is a generator that works, and yields how much it did."""
    with contextlib.redirect_stdout(sys.stderr):
        for _ in sys.stdin:
            began = time.perf_counter()
            print(next(turns), time.perf_counter() - began, file=sys.__stdout__, flush=True)


def in_turns(commands, turns):
    """Each command's amount of work a second. Turn 0 warms up, and does not count."""

    def turn_of(process):
        print(file=process.stdin, flush=True)
        return [float(figure) for figure in (process.stdout.readline() or sys.exit(f"{process.args} failed")).split()]

    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = [stack.enter_context(subprocess.Popen(list(map(str, each)), **pipes)) for each in commands]
        rounds = [[turn_of(process) for process in processes] for _ in range(turns + 1)]
    sides = (zip(*own, strict=True) for own in zip(*rounds[1:], strict=True))
    return [sum(amounts) / sum(seconds) for amounts, seconds in sides]


def peak_command(precision):
    """For a side whose figure is the machine's FLOP rate on large products of matrices."""
    return [sys.executable, __file__, precision]


def products(precision, width=1024, count=200):
    share_our_allocator()
    import jax

    matrix, product = jax.random.uniform(jax.random.key(0), (width, width), precision), jax.jit(jax.numpy.matmul)
    while True:
        for _ in range(count):
            product(matrix, matrix).block_until_ready()
        yield count * 2 * width**3


if __name__ == "__main__":
    serve(products(sys.argv[1]))
