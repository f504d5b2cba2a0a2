"""The page, for one run or for several side by side."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

import jinja2

from plm_jax.bucket import locate
from plm_jax.config import dump_config, flatten
from plm_jax.errors import UserError
from plm_jax.files import write_bytes
from plm_jax.folder import REPORT
from plm_jax.reports.charts import COLOURS, charts
from plm_jax.reports.diagnosis import diagnose
from plm_jax.reports.history import History, histories

_MARK = b'<meta name="generator" content="plm-jax">'
_MOST_RUNS = 100
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def report(names: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str] | None) -> Path:
    runs = [run for name in names for run in histories(name)]
    if not 0 < len(runs) <= _MOST_RUNS:
        raise UserError(f"A report compares from 1 to {_MOST_RUNS} runs, and these are {len(runs):,}.")
    target = locate(out or REPORT)
    if target.is_dir() or (target.exists() and target.stat().st_size and _MARK not in target.read_bytes()):
        raise UserError(f"{target} exists and is not a report. Name another file with --out.")
    write_page(runs, target)
    return target


def write_page(runs: Sequence[History], target: Path) -> None:
    settings = [dict(flatten(run.record.config.model_dump(mode="json", exclude={"out"}))) for run in runs]
    by_key = {key: [own.get(key) for own in settings] for key in itertools.chain(*settings)}
    page = _TEMPLATES.get_template("page.html").render(
        runs=runs,
        colours=COLOURS,
        figures=sorted({name for run in runs for name in run.held_out}, key=lambda name: (name != "loss", name)),
        differences={key: values for key, values in by_key.items() if values.count(values[0]) < len(values)},
        charts=charts(runs),
        diagnose=diagnose,
        dump_config=dump_config,
    )
    write_bytes(target, page.encode(errors="replace"))
