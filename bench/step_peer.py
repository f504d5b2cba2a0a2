"""The networks of bench/step.py in PyTorch. Each function gives a module whose call returns the loss of one batch."""

import math

import torch
import transformers
from torch import nn
from torch.nn import functional


class Loss(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.parts, self.forward = nn.ModuleList(parts), function


def encoder_sizes(layers, width, vocabulary):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // 64}
    return sizes | {"intermediate_size": 4 * width, "vocab_size": vocabulary, "attn_implementation": "sdpa"}


def roberta(layers, width, ids, vocabulary, **settings):
    model = transformers.RobertaForMaskedLM(
        transformers.RobertaConfig(
            **encoder_sizes(layers, width, vocabulary), type_vocab_size=1, max_position_embeddings=514, **settings
        )
    )
    labels = torch.where(torch.rand(ids.shape, device=ids.device) < 0.15, ids, -100)
    return Loss(lambda: model(input_ids=ids, labels=labels).loss, model)


def bert(layers, width, ids, vocabulary):
    model = transformers.BertForPreTraining(transformers.BertConfig(**encoder_sizes(layers, width, vocabulary)))
    labels = torch.where(torch.rand(ids.shape, device=ids.device) < 0.15, ids, -100)
    return Loss(lambda: model(input_ids=ids, labels=labels, next_sentence_label=ids[:, 1] % 2).loss, model)


def electra(layers, width, ids, vocabulary):
    """transformers has no joint model. This one computes the generator's logits at the masks only, as we do."""
    generator, discriminator = (
        kind(transformers.ElectraConfig(**encoder_sizes(layers, own, vocabulary), embedding_size=width))
        for kind, own in ((transformers.ElectraForMaskedLM, width // 4), (transformers.ElectraForPreTraining, width))
    )
    generator.electra.embeddings = discriminator.electra.embeddings
    generator.tie_weights()
    places = torch.rand(ids.shape, device=ids.device).argsort()[:, : round(0.15 * ids.shape[1])]

    def loss():
        vectors = generator.electra(ids.scatter(1, places, 4)).last_hidden_state
        logits = generator.generator_lm_head(
            generator.generator_predictions(vectors.take_along_dim(places[..., None], 1))
        )
        sums = logits.detach().float().softmax(-1).cumsum(-1)
        drawn = torch.searchsorted(sums, torch.rand_like(sums[..., :1]))[..., 0].clamp(max=vocabulary - 1)
        shown = ids.scatter(1, places, drawn)
        masked = functional.cross_entropy(logits.flatten(0, 1), ids.gather(1, places).flatten())
        return masked + 50 * discriminator(shown, labels=shown != ids).loss

    return Loss(loss, generator, discriminator)


def gpt(layers, width, ids, vocabulary, **settings):
    """GPT-2's class, which has the same cost as the first GPT's and fused attention too."""
    sizes = {"n_layer": layers, "n_embd": width, "n_head": width // 64, "vocab_size": vocabulary, "use_cache": False}
    config = transformers.GPT2Config(
        **sizes, **settings, activation_function="gelu_pytorch_tanh", attn_implementation="sdpa"
    )
    model = transformers.GPT2LMHeadModel(config)
    return Loss(lambda: model(input_ids=ids, labels=ids).loss, model)


def elmo(layers, width, ids, vocabulary):
    """With PyTorch's own LSTM, which neither clips nor starts afresh within a row, and so does a little less."""
    half, features, samples = width // 2, 2 * width, 8192
    counts = (count * width // 1024 for count in (32, 32, 64, 128, 256, 512, 1024))
    characters, filters = nn.Embedding(261, 16), [nn.Conv1d(16, count, size) for size, count in enumerate(counts, 1)]
    highways, projection = [nn.Linear(features, 2 * features) for _ in range(2)], nn.Linear(features, half)
    lstms = [nn.LSTM(half, 4 * width, proj_size=half) for _ in range(2 * layers)]
    softmax, spellings = nn.Linear(half, vocabulary), torch.randint(261, (ids.numel(), 50), device=ids.device)

    def loss():
        x = characters(spellings).transpose(1, 2)
        x = torch.cat([each(x).max(dim=-1).values for each in filters], dim=-1).relu()
        for highway in highways:
            gate, change = highway(x).chunk(2, dim=-1)
            x = x + gate.sigmoid() * (change.relu() - x)
        words, total = projection(x).view(ids.shape[1], -1, half), 0
        drawn = (torch.rand(samples, device=ids.device) * math.log(vocabulary)).expm1().long()
        for direction, x in enumerate((words, words.flip(0))):
            for layer, lstm in enumerate(lstms[direction::2]):
                x = functional.dropout(x, 0.1)
                x = lstm(x)[0] + x if layer else lstm(x)[0]
            x, targets = functional.dropout(x, 0.1).flatten(0, 1), ids.flatten()
            true = (x * softmax.weight[targets]).sum(-1) + softmax.bias[targets]
            others = functional.linear(x, softmax.weight[drawn], softmax.bias[drawn]).masked_fill(
                drawn == targets[:, None], -1e9
            )
            total += functional.softplus(others.float().logsumexp(-1) - true).mean() / 2
        return total

    return Loss(loss, characters, *filters, *highways, projection, *lstms, softmax)
