"""The manual's commands, links and example hold."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main

from plm_jax.cli import app
from plm_jax.config import load_config, parse_overrides
from plm_jax.objective import resolve
from plm_jax.selftrain.settings import SelfTraining

from support import arguments, logged

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], file


def test_commands_name_real_verbs_options_presets_and_keys():
    verbs, checked = typer.main.get_command(app).commands, 0
    for line in re.findall(r"^plm .*", "".join(page.read_text().replace("\\\n", "") for page in PAGES), re.MULTILINE):
        _, verb, *words = shlex.split(re.sub(" {2,}[#a-zA-Z][^=]*$", "", line), comments=True)
        options = {name for parameter in verbs[verb].params for name in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options, line
        if verb in ("train", "self-train", "prepare", "plan") and re.fullmatch(r"[a-z][\w-]*", words[0]):
            overrides = parse_overrides([word for word in words if "=" in word])
            section = load_config(words[0], overrides, SelfTraining).config.objective
            resolve({key: value for key, value in section.items() if key == "name" or f"objective.{key}" in overrides})
            checked += 1
    assert checked > 20


def test_the_settings_page_is_what_the_types_give():
    page = runpy.run_path(str(ROOT / "docs/settings.py"))["page"]()
    assert page == (ROOT / "docs/settings.md").read_text("utf-8"), "run python docs/settings.py"


def test_an_objective_from_outside_the_package_learns(small, tmp_path):
    settings = arguments(small | {"steps": 300, "log.every": 100, "out": tmp_path / "run"})
    subprocess.run([sys.executable, ROOT / "examples/word_order.py", *settings], check=True)
    assert logged(tmp_path / "run")[-1]["eval/order"] < 0.3  # ignoring the text gives 0.5
