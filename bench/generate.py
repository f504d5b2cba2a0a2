"""Times greedy generation beside transformers, in float32: a whole process, and further calls within one.

python bench/generate.py --peer PYTHON_WITH_TORCH [--model openai-community/gpt2] [--tokens 100]
"""

import argparse
import subprocess
import sys
import time

PROMPT = "The history of the city begins in the twelfth century, when"


def ours(name, tokens):
    import plm_jax

    model = plm_jax.load(name)
    return lambda: model.generate(PROMPT, tokens=tokens)


def peer(name, tokens):
    import transformers

    tokenizer, model = (
        kind.from_pretrained(name) for kind in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    inputs = tokenizer(PROMPT, return_tensors="pt")
    return lambda: tokenizer.decode(model.generate(**inputs, do_sample=False, max_new_tokens=tokens)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=sys.executable)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tokens", type=int, default=100)
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options, start = parser.parse_args(), time.perf_counter()
    if options.one:
        generate, times = {"ours": ours, "peer": peer}[options.one](options.model, options.tokens), []
        for _ in range(3):
            text = generate()
            times.append(time.perf_counter() - start)
            start = time.perf_counter()
        rate = options.tokens / min(times[1:])
        print(f"{options.one}: {times[0]:.1f} s to the first text, then {rate:.1f} tokens/s; {text[-40:]!r}")
        return
    for python, side in (sys.executable, "ours"), (options.peer, "peer"):
        command = [python, __file__, "--one", side, "--model", options.model, "--tokens", str(options.tokens)]
        subprocess.run(command, check=True, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
