"""Comparisons with transformers on PyTorch. They download tokenizers, and with --full whole models."""

import os
import tempfile
from unittest import mock

import pytest

from support import make_documents

if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="plm-parity-")
    os.environ["PLM_CACHE"] = _cache.name
else:  # the workers fill the cores, and the libraries' own threads would only wait for each other
    os.environ["PJRT_NPROC"] = os.environ["OMP_NUM_THREADS"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="the published models instead of small random ones")


def pytest_generate_tests(metafunc):
    if "model" in metafunc.fixturenames:
        trains = not {"text", "task"}.isdisjoint(metafunc.fixturenames)
        small = ["bert", "roberta", "modernbert"]
        small += [pytest.param(name, marks=[pytest.mark.slow] * trains) for name in ("xlm-roberta", "distilbert")]
        full = ["bert-base-uncased", "bert-base-chinese", "roberta-base", "xlm-roberta-base"]
        full += ["answerdotai/ModernBERT-base", "sentence-transformers/all-MiniLM-L6-v2"]
        metafunc.parametrize(
            "model", full if metafunc.config.getoption("full") else small, indirect=True, scope="session"
        )


@pytest.fixture(scope="session")
def model(request, tmp_path_factory):
    """A hub name, or the folder of a small model of that family with a published tokenizer."""
    if request.config.getoption("full"):
        return request.param
    import torch
    import transformers

    family, folder = request.param, tmp_path_factory.mktemp(request.param)
    source = {"bert": "google-bert/bert-base-uncased", "xlm-roberta": "FacebookAI/xlm-roberta-base"}
    source["distilbert"] = source["bert"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source.get(family, "FacebookAI/roberta-base"))
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    sizes = {"num_hidden_layers": 4, "hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 48}
    own = {
        "distilbert": {"max_position_embeddings": 64},
        "bert": {"max_position_embeddings": 64},
        "modernbert": {"max_position_embeddings": 64, "local_attention": 8, "cls_token_id": 0, "sep_token_id": 2},
    }.get(family, {"max_position_embeddings": 66, "type_vocab_size": 1})
    if family == "distilbert":
        own["hidden_dim"] = sizes.pop("intermediate_size")
    config = transformers.AutoConfig.for_model(family, vocab_size=len(tokenizer), **ids, **sizes, **own)
    torch.manual_seed(0)
    kind = transformers.AutoModelForPreTraining if family == "bert" else transformers.AutoModelForMaskedLM
    network = kind.from_config(config)
    with torch.no_grad():  # biases and norms too, or a swap among them would go unseen
        for parameter in network.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def quick_compiling():
    """For whole files that compile many programs and run each once. The others see LLVM's optimizer at work."""
    with mock.patch.dict("plm_jax.hardware.COMPILER_OPTIONS", cpu={"xla_backend_optimization_level": 0}):
        yield


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "corpus.txt"
    path.write_text("\n\n".join(make_documents(400)), encoding="utf-8")
    return path
