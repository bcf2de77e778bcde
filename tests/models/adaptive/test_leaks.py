"""No kind of model, static or adapting, may know a token before it has scored it."""

import copy
import math

import numpy as np
import pytest
import torch
from support import prose, shaken, tokenizer_for

from heldout import LSTM, Network, Transformer
from heldout.models.adaptive import context_mixer, gradient_steps, ngram_cache
from heldout.models.adaptive import model as adaptive_model
from heldout.models.adaptive.model import AdaptiveModel
from heldout.models.gate import ExpertOutputs, Gate
from heldout.models.mixture import Gates, Member, MixtureModel, expert_outputs_of
from heldout.models.neural import NeuralModel
from heldout.models.ngram import NgramModel
from heldout.models.ngram_counts import NgramSettings
from heldout.models.predictor import IncrementalPredictor
from heldout.runs.folder import Run
from heldout.runs.loading import adapting, load_model
from heldout.scoring.scorer import score_by_spans, score_sequences

KINDS = ["transformer", "lstm", "ngram", "mixture"]
EVERY_WAY = pytest.mark.parametrize(
    ("kind", "adapts"), [("mixture", False), *((kind, True) for kind in KINDS)]
)


@pytest.fixture
def model(kind, adapts, trained, mixed):
    folder = mixed if kind == "mixture" else trained[kind]
    with_counts = Run(mixed) if kind == "mixture" else None
    saved = load_model(folder, "cpu")
    return adapting(saved, with_counts) if adapts else saved


def scored(model, *sequences, batch_size=None):
    return score_sequences(model, sequences, model.window, model.stride, batch_size)


def some_text(model, length):
    return model.tokenizer.encode(prose(40, seed=5))[:length].astype(np.int64)


@pytest.fixture(scope="module")
def over_few_words():
    """Random models of each kind and their context model, over few enough tokens to try each."""
    tokenizer = tokenizer_for("a b c d e\n", "word")
    tokens = np.random.default_rng(0).integers(tokenizer.size, size=400)
    models = {"ngram": NgramModel.train(tokens, tokenizer, NgramSettings(order=3))}
    for kind, net in [("transformer", Transformer), ("lstm", LSTM)]:
        network = Network(net, tokenizer.size, {"cutoffs": [3]}, width=12, context=16)
        models[kind] = NeuralModel(shaken(network), tokenizer)
    outputs = [
        score_by_spans(each, [tokens], each.window, each.stride, with_features=True)[0]
        for each in models.values()
    ]
    members = [Member(kind, each, {}, b"") for kind, each in models.items()]
    gates = Gates.fit(expert_outputs_of(outputs), np.ones(len(tokens), bool))
    models["mixture"] = MixtureModel(members, gates, "")
    return models, context_mixer.ContextModel.train(tokens, tokenizer.pieces, 200)


@EVERY_WAY
def test_the_whole_vocabulary_sums_to_one(kind, adapts, over_few_words, monkeypatch):
    models, counts = over_few_words
    model = AdaptiveModel(models[kind], counts) if adapts else models[kind]
    for module in (gradient_steps, context_mixer, adaptive_model):
        monkeypatch.setattr(module, "STEP_TOKENS", 32)
    # Long enough that the nets and the gate have learned. The text repeats, so counts take part.
    before = np.tile(np.random.default_rng(1).integers(model.tokenizer.size, size=25), 3)
    endings = scored(model, *(np.append(before, token) for token in range(model.tokenizer.size)))
    assert sum(math.exp(each[-1]) for each in endings) == pytest.approx(1, abs=1e-4)


@EVERY_WAY
def test_later_text_moves_no_earlier_score(model, monkeypatch):
    monkeypatch.setattr(context_mixer, "BLOCK_TOKENS", 256)
    tokens = some_text(model, 600)
    [whole] = scored(model, tokens)
    for cut in (1, 100, 129, 300, 599):
        other = np.concatenate([tokens[:cut], (tokens[cut:] + 1) % model.tokenizer.size])
        for each in scored(model, other, tokens[:cut]):
            np.testing.assert_allclose(each[:cut], whole[:cut], atol=1e-4)


@EVERY_WAY
def test_noise_never_scores_below_its_entropy(model):
    letters = model.tokenizer.encode("aehinost")
    [log_probs] = scored(model, np.random.default_rng(0).choice(letters, 1500))
    assert -log_probs.mean() > math.log(len(letters))


@pytest.mark.parametrize(("kind", "adapts"), [("mixture", False), ("mixture", True)])
def test_neither_the_batch_size_nor_other_items_matter(model):
    first, second = some_text(model, 400), some_text(model, 90)[::-1].copy()
    together = scored(model, first, second, first)
    for tokens, log_probs in zip([first, second, first], together, strict=True):
        np.testing.assert_allclose(scored(model, tokens, batch_size=1)[0], log_probs, atol=1e-4)


def test_a_mixture_scores_as_it_samples(mixed):
    """The sampler adds up whole distributions, one token at a time."""
    model = load_model(mixed, "cpu")
    tokens, predictor = some_text(model, 16), IncrementalPredictor(model)
    inputs = [model.tokenizer.start_id, *tokens[:-1].tolist()]
    one_by_one = [
        predictor.feed([[last]])[0, token] for last, token in zip(inputs, tokens, strict=True)
    ]
    np.testing.assert_allclose(scored(model, tokens)[0], one_by_one, atol=1e-4)


def test_the_ngram_cache_agrees_with_a_loop():
    tokens = np.random.default_rng(0).choice(3, 300, p=[0.8, 0.15, 0.05])
    text, probs = [-1] * 99 + tokens.tolist(), np.zeros((300, 0))
    for length in ngram_cache.CONTEXT_LENGTHS:
        column = []
        for at in range(99, len(text)):
            context = text[at - length : at]
            after = [text[i] for i in range(99, at) if text[i - length : i] == context]
            weights = np.arange(1, len(after) + 1)
            column.append(weights @ np.equal(after, text[at]) / weights.sum() if after else np.nan)
        probs = np.c_[probs, column]
    for window in ngram_cache.UNIGRAM_WINDOWS:
        latest = [tokens[max(0, at - window) : at] == tokens[at] for at in range(1, 300)]
        probs = np.c_[probs, [np.nan, *map(np.mean, latest)]]
    outputs = ngram_cache.expert_outputs(tokens)
    np.testing.assert_array_equal(np.isneginf(outputs.prior_logits), np.isnan(probs))
    np.testing.assert_allclose(np.exp(outputs.log_probs), np.nan_to_num(probs), atol=1e-6)


def test_the_neural_cache_agrees_with_a_loop(monkeypatch):
    monkeypatch.setattr(gradient_steps, "CACHE_SIZE", 12)
    random, cache = np.random.default_rng(0), gradient_steps.NeuralCache(4, torch.device("cpu"))
    states, tokens = random.normal(size=(40, 4)).astype(np.float32), random.integers(3, size=40)
    chunks = zip(torch.tensor(states).split(10), torch.tensor(tokens).split(10), strict=True)
    columns = torch.cat([cache.score_and_store(*each) for each in chunks])
    states /= np.linalg.norm(states, axis=1, keepdims=True)
    for at in range(1, 40):
        earlier = range(max(0, at // 10 * 10 - 12), at)
        for column, (sharpness, decay) in enumerate(gradient_steps.CACHE_EXPERTS):
            weights = [
                math.exp(sharpness * states[at] @ states[i])
                / (at - i + gradient_steps.DISTANCE_OFFSET) ** decay
                for i in earlier
            ]
            prob = np.average(tokens[earlier] == tokens[at], weights=weights)
            assert columns[at, column].item() == pytest.approx(prob, abs=1e-4)


def test_the_neural_cache_helps_on_a_text_that_repeats(trained, monkeypatch):
    model = AdaptiveModel(load_model(trained["lstm"], "cpu"))
    tokens = np.tile(some_text(model, 150), 8)
    for name in ("_LEARNING_RATE", "_EMBEDDING_LEARNING_RATE"):  # nothing else may learn the repeat
        monkeypatch.setattr(gradient_steps, name, 0.0)
    monkeypatch.setattr(ngram_cache, "CONTEXT_LENGTHS", (1,))
    [with_it] = scored(model, tokens)
    monkeypatch.setattr(gradient_steps, "STEP_TOKENS", len(tokens))
    assert with_it.mean() > scored(model, tokens)[0].mean() + 0.05


def test_the_protocol_names_each_way_of_adapting(trained, mixed):
    folders = [trained["ngram"], trained["transformer"], mixed]
    models = [adapting(load_model(each, "cpu"), Run(each)) for each in folders]
    ways = [model.protocol_fields(some_text(model, 5))["adapt"] for model in models]
    of_a_net = "counts, like states and gradient steps"
    assert ways == ["counts", of_a_net, f"context mixing, {of_a_net}"]


def test_gradient_steps_agree_with_a_loop(trained):
    model = load_model(trained["lstm"], "cpu")
    tokens, network = some_text(model, 300), copy.deepcopy(model.network).requires_grad_()
    optimizer, state, expected = gradient_steps._optimizer(network), None, []
    inputs = torch.tensor([model.tokenizer.start_id, *tokens])
    for start in range(0, 300, gradient_steps.STEP_TOKENS):
        total = 0
        for at in range(start, min(300, start + gradient_steps.STEP_TOKENS)):
            hidden, state = network.net(inputs[None, at : at + 1], state)
            log_prob = network.head.distribution(hidden[0])[0, tokens[at]]
            expected.append(log_prob.item())
            total -= log_prob / gradient_steps.STEP_TOKENS
        total.backward()
        optimizer.step()
        optimizer.zero_grad()
        state = tuple(each.detach() for each in state)
    [(net_outputs, *_)] = gradient_steps.score_each(
        model, [tokens], model.window, model.stride, None
    )
    np.testing.assert_allclose(net_outputs[:, 0], expected, atol=1e-3)
    assert np.abs(net_outputs[:, 0] - scored(model, tokens)[0]).max() > 0.01


def test_the_gates_gradients_agree_with_differences():
    random = np.random.default_rng(0)
    outputs = ExpertOutputs(-random.random((20, 3)), random.normal(size=(20, 4)), np.zeros((20, 3)))
    gate = Gate(*(random.normal(0, 0.3, e.shape) for e in vars(Gate.untrained(outputs)).values()))

    def loss():
        return -gate.mix(outputs).mean()

    for values, gradient in zip(vars(gate).values(), gate.gradients(outputs), strict=True):
        for place in np.ndindex(values.shape):
            before = loss()
            values[place] += 1e-7
            assert (loss() - before) / 1e-7 == pytest.approx(gradient[place], abs=1e-4)
