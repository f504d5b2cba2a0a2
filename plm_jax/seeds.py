"""One experiment under several seeds. Each is an ordinary run, so the same command resumes and skips finished ones."""

import dataclasses
import re
import statistics
from pathlib import Path

from plm_jax import hosts, run
from plm_jax.bucket import locate
from plm_jax.checkpoint import saved_score
from plm_jax.config import Request, flatten
from plm_jax.console import say
from plm_jax.errors import UserError
from plm_jax.files import write_record
from plm_jax.folder import SEEDS, RunFolder
from plm_jax.metrics import held_out_figures
from plm_jax.settings import Config


def folder_names(config: Config, out: Path) -> dict[int, str]:
    """By seed. A summary of only some of the seeds in `out` must not replace that of all."""
    names = {seed: f"seed-{seed}" for seed in range(config.seed, config.seed + config.seeds)}
    if others := sorted({path.name for path in out.glob("seed-*")} - {*names.values()}):
        raise UserError(f"{out} also holds {', '.join(others)}. Ask for those seeds too, or choose another out=.")
    return names


def require_same_command(config: Config) -> None:
    hosts.require_same(dict(flatten(config.model_dump(mode="json"))), "Run the same command on all hosts.")


def train(request: Request) -> Path:
    config = request.config
    require_same_command(config)
    if config.seeds == 1:
        return run.train(request)
    out = locate(config.out)
    if out.is_file() or any(not re.fullmatch(rf"seed-\d+|{SEEDS}|\..*", path.name) for path in out.glob("*")):
        raise UserError(f"{out} exists and does not hold the runs of several seeds. Choose another with out=.")
    figures: dict[str, dict[str, float]] = {}
    scores = {}
    for seed, name in folder_names(config, out).items():
        say(f"Seed {seed}, run {len(figures) + 1} of {config.seeds}")
        own = config.model_copy(update={"out": str(out / name), "seed": seed % 2**32, "seeds": 1})
        folder = RunFolder(run.train(dataclasses.replace(request, config=own)))
        if config.time:  # seeds can be compared only at one length and size
            chosen = folder.record().config
            config = config.model_copy(
                update={key: getattr(chosen, key) for key in ("time", "steps", "model", "batch_size")}
            )
            request = dataclasses.replace(request, typed=request.typed | {"steps"})
        step = folder.step_in_use()
        figures[name], score = held_out_figures(folder.path, step), saved_score(folder.checkpoints / str(step))
        scores[name] = -figures[name].get("loss", 0) if score is None else score

    values = {metric: [own[metric] for own in figures.values() if metric in own] for metric in figures[name]}
    mean = {metric: statistics.mean(own) for metric, own in values.items()}
    spread = {metric: statistics.stdev(own) for metric, own in values.items() if len(own) > 1}
    best = max(scores, key=scores.__getitem__)
    hosts.on_lead(lambda: write_record(out / SEEDS, {"best": best, "mean": mean, "std": spread, "runs": figures}))
    say(f"Held out, mean and standard deviation over {config.seeds} seeds:")
    for metric in spread:
        say(f"  {metric:<16}{mean[metric]:.4f} ± {spread[metric]:.4f}")
    say(f"As a model, {out} stands for its best run, {best}.")
    return out
