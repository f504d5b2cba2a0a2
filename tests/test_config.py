import pytest

import plm_jax
from plm_jax.config import PRESETS, dump_config, load_config, parse_overrides, presets
from plm_jax.errors import UserError
from plm_jax.objective import resolve
from plm_jax.optim import learning_rate
from plm_jax.selftrain.settings import SelfTraining


def load(name, *overrides):
    return load_config(name, parse_overrides(list(overrides)), SelfTraining).config


@pytest.mark.parametrize("name", presets())
def test_a_preset_loads_and_states_its_source(name):
    resolve(load(name, "init=model", *["data.bank=text"] * name.startswith("sentaugment")).objective)
    assert "# Source:" in (PRESETS / f"{name}.yaml").read_text()


def test_roberta_has_the_papers_schedule():
    config = load("roberta")
    assert (config.batch_size, config.seq_len, config.steps) == (8192, 512, 500_000)
    rates = [learning_rate(config.optimizer, step, config.steps) for step in (12_000, 24_000, 262_000, 500_000)]
    assert rates == pytest.approx([3e-4, 6e-4, 3e-4, 0], abs=2e-9)


def test_overrides_beat_the_file_which_beats_what_it_extends(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: roberta\nseed: 3\nmodel:\n  size: small\n")
    (tmp_path / "mine.yaml").write_text("\ufeffextends: base.yaml\r\nmodel.size: mini\r\nseq_len: 64\r\n", "utf-8")
    config = load(tmp_path / "mine.yaml", "seq_len=32", "optimizer.lr=1e-5", "epochs=2")
    assert (config.seed, config.model.size, config.model.dropout, config.seq_len) == (3, "mini", 0.1, 32)
    assert (config.optimizer.lr, config.steps, config.epochs, config.out) == (1e-5, None, 2, "runs/mine")


def test_a_value_is_read_as_its_keys_type():
    config = load("fast", "out=007", "data.text=no", "data.language=no", "optimizer.clip=null", "steps=10_000")
    assert (config.out, config.data.text, config.data.language) == ("007", "no", "no")
    assert (config.optimizer.clip, config.steps) == (None, 10_000)
    assert resolve(load("fast", "objective.whole_word=false").objective)[1].whole_word is False


@pytest.mark.parametrize(
    "written",
    ["{a.txt: 3, b: 1}", "[{path: a.txt, weight: 3}, {path: b, weight: 1}]"],
)
def test_sources_take_weights_and_shared_settings(written):
    sources = load("fast", f"data.train={written}", "data.encoding=GBK").data.sources("train")
    assert [(s.path, s.weight, s.encoding) for s in sources] == [("a.txt", 3, "gbk"), ("b", 1, "gbk")]


def test_a_saved_config_loads_back_unchanged(tmp_path):
    config = load("fast", "data.train=[a, {path: 文本, encoding: cp1252}]", "data.text=none.", "epochs=1.5")
    (tmp_path / "config.yaml").write_text(dump_config(config), "utf-8")
    again = load(tmp_path / "config.yaml")
    assert (again.data.sources("train"), again.optimizer) == (config.data.sources("train"), config.optimizer)
    assert (again.epochs, again.steps, again.model) == (1.5, None, config.model)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimiser.lr=1", "unknown key 'optimiser.lr'. The nearest is 'optimizer.lr'"),
        ("lr=1", "nearest is 'optimizer.lr'"),
        ("batchsize=1", "nearest is 'batch_size'"),
        ("model.dropuot=0", "nearest is 'model.dropout'"),
        ("objective.mask_rat=0.2", "nearest is 'objective.mask_rate'"),
        ("objective.name=os:system", "no such objective"),
        ("model.size=huge", "model.size=huge: .*'tiny', 'mini'"),
        ("model=mini", "'model' is a section"),
        ("steps=0", "steps=0"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("data.encoding=klingon", "no such encoding"),
        ("data.train=[{path: a, weight: 1}, b]", "give every source"),
        ("model.heads=5", "256 / 5"),
        ("steps", "key=value"),
    ],
)
def test_a_wrong_override_is_named(override, message, tmp_path):
    with pytest.raises(UserError, match=message):
        plm_jax.train(
            "fast", **parse_overrides(["data.train=unread", "model.size=mini", override]), out=tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("extends: fast\nmodel:\n  sise: mini\n", "line 3: unknown key 'model.sise'. The nearest is 'model.size'"),
        ("seed: 1\nsteps: many\n", "line 2: steps=many"),
        ("steps: 1\nsteps: 2\n", "line 2: 'steps' is set twice"),
        ("steps: 1\n\tseed: 2\n", "line 2: not valid YAML"),
        ("extends: mine.yaml\n", "extends itself"),
        ("extends: fats\n", "Did you mean 'fast'"),
        ("steps=3\n", "key: value"),
        ("model: &a {size: *a}\n", "nested"),
        pytest.param("steps: " + "[" * 5000, "nested", id="very deep"),
        ("batch_size: 10000000000\n", "line 1: batch_size=.* less than or equal to 1048576"),
    ],
)
def test_a_wrong_file_is_named_with_its_line(content, message, tmp_path):
    (tmp_path / "mine.yaml").write_text(content)
    with pytest.raises(UserError, match=message):
        load(tmp_path / "mine.yaml")
