import json

import jax
import numpy as np
import pytest

import plm_jax
from plm_jax import UserError
from plm_jax.models.softmax import sample
from plm_jax.objectives.masking import Examples
from plm_jax.saved import open_saved
from plm_jax.step import initial_params, micro_batch

from support import batch_at, experiment, logged


@pytest.fixture(scope="module")
def narrow(small):
    return small | {"model.embedding_width": 16, "objective.generator_share": 0.5}


@pytest.fixture(scope="module")
def run(narrow, tmp_path_factory):
    return plm_jax.train("electra", **narrow, out=tmp_path_factory.mktemp("electra") / "run")


@pytest.mark.parametrize(
    ("preset", "generator", "parameters"),
    [
        ("electra-small", (12, 64, 1, 256), 13_483_008),
        ("electra", (12, 256, 4, 1024), 108_891_648),
        ("electra-large", (24, 256, 4, 1024), 334_092_288),
    ],
)
def test_the_presets_have_the_papers_sizes(preset, generator, parameters):
    """The parameters are those of transformers' ElectraModel."""
    from plm_jax.config import load_config
    from plm_jax.models.architecture import Architecture
    from plm_jax.objective import resolve

    config = load_config(preset, {}).config
    kind, settings = resolve(config.objective)
    objective = kind(settings, Architecture.of(config.model, 30_522, config.seq_len), None, None)
    own = objective.generator_arch
    assert ((own.layers, own.width, own.heads, own.mlp_width), objective.arch.parameters) == (generator, parameters)


@pytest.mark.slow
def test_only_the_shared_embeddings_feel_both_losses(narrow):
    setup = experiment(narrow, "electra")
    batch = batch_at(setup, 1)
    params = jax.jit(initial_params, static_argnums=0)(setup.objective, 0, batch)

    @jax.jit
    def gradients(params):
        def totals(params):
            terms = setup.objective.apply({"params": params}, micro_batch(batch), train=True, progress=0.0)
            return {name: terms[name].total for name in ("mlm", "discriminator")}

        return jax.jacrev(totals)(params)

    def reached(grads):
        names = (
            path[0].key if path[0].key != "backbone" else path[1].key
            for path, grad in jax.tree.leaves_with_path(grads)
            if grad.any()
        )
        return set(names)

    found = gradients(params)
    assert "embeddings" not in params["generator"]
    assert reached(found["mlm"]) == {"embeddings", "generator", "generator_head"}
    assert reached(found["discriminator"]) == {
        "embeddings",
        "embedding_projection",
        "transformer",
        "discriminator_head",
    }
    assert all(grad.any() for grad in jax.tree.leaves(found["mlm"]["backbone"]["embeddings"]))


def test_masks_are_85_to_15_and_a_right_sample_is_real(narrow):
    setup = experiment(narrow | {"batch_size": 400, "seq_len": 128}, "electra")
    objective, text = setup.objective.bind({}), micro_batch(batch_at(setup, 1))["text"]
    ids, examples = jax.numpy.asarray(text["ids"]), Examples.rows(text["seeds"], 128)
    masked = objective.mask({"ids": ids}, examples, train=True)
    ordinary, chosen = (~np.isin(ids, objective.vocabulary.special)).sum(), masked.used.sum()
    assert chosen / ordinary == pytest.approx(0.15, abs=0.002)
    assert (masked.ids != ids).sum() == (masked.ids == objective.vocabulary.mask).sum()
    assert (masked.ids != ids).sum() / chosen == pytest.approx(0.85, abs=0.015)

    right = np.log(np.where(jax.nn.one_hot(masked.targets, 400), 0.6, 0.4 / 394))
    shown = objective.replace(ids, masked, right, examples)
    assert (shown != ids).sum() / chosen == pytest.approx(0.4, abs=0.02)
    assert not np.isin(shown[shown != ids], objective.vocabulary.special).any()


def test_samples_follow_the_softmax():
    rng = np.random.default_rng(0)
    logits = np.append(rng.normal(size=36) * 2, -np.inf).astype(np.float32)
    dice = np.append(rng.random((99_998, 2), np.float32), [[0, 0], [1 - 2**-24] * 2], axis=0).astype(np.float32)
    counts = np.bincount(sample(np.broadcast_to(logits, (len(dice), 37)), dice), minlength=37)
    assert counts[36:].tolist() == [0]
    np.testing.assert_allclose(counts / len(dice), jax.nn.softmax(logits), atol=0.004)


def test_the_loss_is_the_weighted_sum(run):
    for row in logged(run):
        assert row["loss"] == pytest.approx(row["mlm"] + 50 * row["discriminator"])


def test_both_networks_export_and_import(run, narrow, tmp_path):
    plm_jax.load(run).export(folder := tmp_path / "exported")
    classes = [json.loads((own / "config.json").read_text())["architectures"] for own in (folder, folder / "generator")]
    assert classes == [["ElectraForPreTraining"], ["ElectraForMaskedLM"]]
    assert plm_jax.load(folder / "generator").fill_mask("The [MASK].") == plm_jax.load(run).fill_mask("The [MASK].")
    with pytest.raises(UserError, match="has no generator"):
        plm_jax.load(folder).fill_mask("The [MASK].")

    settings = {key: value for key, value in narrow.items() if key.startswith(("data", "seq", "batch", "hard"))}
    settings |= {"steps": 1, "optimizer.lr": 1e-30}
    both = plm_jax.train(
        "electra", init=folder, objective={"generator": folder / "generator"}, **settings, out=tmp_path / "both"
    )
    again = plm_jax.train("electra", init=run, **settings, out=tmp_path / "again")  # the preset's generator is narrower
    for other in both, again:
        jax.tree.map(
            lambda a, b: np.testing.assert_allclose(a, b, atol=1e-20),
            open_saved(other).weights(),
            open_saved(run).weights(),
        )


@pytest.mark.slow
def test_a_task_takes_the_discriminator_and_pre_training_can_follow(run, labelled, text, tmp_path):
    settings = {"data.train": labelled["classify"], "steps": 1, "optimizer.lr": 1e-30}
    tuned = plm_jax.train("classify", init=run, **settings, out=tmp_path / "run")
    name = "backbone/transformer/layer_1/mlp/up/kernel"
    np.testing.assert_array_equal(open_saved(tuned).weights()[name], open_saved(run).weights()[name])
    (tmp_path / "words").write_text("zyzzyva")
    settings = {
        "data.train": text,
        "tokenizer.add_words": tmp_path / "words",
        "steps": 1,
        "seq_len": 32,
        "batch_size": 4,
    }
    for share in 0.5, 0.25:  # the generator that was carried along, and a new one
        again = plm_jax.train(
            "electra", init=tuned, objective={"generator_share": share}, **settings, out=tmp_path / str(share)
        )
        assert open_saved(again).weights()["generator_head/bias"].shape == (401,)


def test_an_encoder_that_exports_as_electra_has_its_head(narrow):
    settings = {key: value for key, value in narrow.items() if key != "objective.generator_share"}
    assert experiment(settings, "roberta").arch.pooler_activation == "gelu"


def test_muon_is_gentler_with_a_discriminator_unless_told_otherwise(small):
    def scale(**overrides):
        return experiment(small | {"objective.name": "electra"} | overrides).config.optimizer.muon_scale

    assert (scale(), scale(optimizer={"muon_scale": 12})) == (4, 12)
