"""An exported net in transformers. scripts/check_exports.sh repeats these on other versions."""

import copy

import pytest
import torch
from support import prose
from torch.testing import assert_close

import heldout
from heldout.runs.loading import load_model
from heldout.scoring.scorer import score_text

transformers = pytest.importorskip("transformers")

# Two have the same length, and some are longer than the transformer's window of 16 characters.
TEXTS = [
    "the",
    "the old cat sees a proud queen",
    "a red fox",
    "the tired baker greets",
    "a old dog",
]


@pytest.fixture(scope="module", params=["transformer", "lstm"])
def exported(request, trained, tmp_path_factory):
    """A run's folder, and its export's model and tokenizer."""
    from heldout.analysis.export.modeling_heldout import HeldoutForCausalLM

    run = trained[request.param]
    folder = heldout.load(run).export("transformers", tmp_path_factory.mktemp("export") / "out")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    return run, HeldoutForCausalLM.from_pretrained(folder), tokenizer


@pytest.fixture
def model(exported):
    return copy.deepcopy(exported[1])


@pytest.fixture
def tokenizer(exported):
    return exported[2]


def encode(tokenizer, texts, **options):
    """Pad the texts, and then put the start token first, as scripts for GPT-2 do."""
    batch = tokenizer(texts, padding=True, return_tensors="pt", **options)
    ones = torch.ones(len(texts), 1, dtype=torch.long)
    ids = torch.cat([ones * tokenizer.bos_token_id, batch.input_ids], 1)
    return {"input_ids": ids, "attention_mask": torch.cat([ones, batch.attention_mask], 1)}


def with_labels(batch):
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def record_tokens_read(model):
    counts = []
    model.net.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def test_generate_reads_each_token_once_and_an_overlap_when_the_window_moves(model, tokenizer):
    counts = record_tokens_read(model)
    model.generate(**encode(tokenizer, ["the"]), max_new_tokens=40)
    # 4 + 39 tokens go in. A window of 16 moves at the 17th, 25th, 33rd and 41st, and rereads 8.
    assert sum(counts) == 43 + (4 * 8 if model.config.net == "Transformer" else 0)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_cached_batch_generates_what_each_prompt_does_alone(model, tokenizer, beams, side):
    options = {"max_new_tokens": 10, "num_beams": beams}
    together = model.generate(**encode(tokenizer, TEXTS, padding_side=side), **options)
    for text, row in zip(TEXTS, together, strict=True):
        [alone] = model.generate(**encode(tokenizer, [text]), **options, use_cache=False)
        assert row[-10:].tolist() == alone[-10:].tolist()


@pytest.mark.parametrize("argument", ["cache", "past_key_values"])
def test_a_cache_continues_the_text_under_either_name(model, tokenizer, argument):
    ids, mask = encode(tokenizer, TEXTS).values()
    whole = model(ids, mask, use_cache=False).logits
    first = model(ids[:, :5], mask[:, :5])
    cache, counts, parts = first.past_key_values, record_tokens_read(model), [first.logits]
    for start, end in [(5, 6), (6, 14), (14, ids.shape[1])]:
        parts.append(model(ids[:, start:end], mask[:, :end], **{argument: cache}).logits)
    assert counts[0] == 4  # one token of each text but the first, which has ended
    assert_close(torch.cat(parts, 1)[mask == 1], whole[mask == 1], atol=1e-4, rtol=0)
    assert_close(parts[-1][0, -1], whole[0, 3], atol=1e-4, rtol=0)


def test_generate_continues_from_a_returned_cache(model, tokenizer):
    prompt = encode(tokenizer, ["the"])
    whole = model.generate(**prompt, max_new_tokens=8)
    first = model.generate(**prompt, max_new_tokens=3, return_dict_in_generate=True)
    ids, cache, counts = first.sequences, first.past_key_values, record_tokens_read(model)
    mask = torch.ones_like(ids)
    rest = model.generate(ids, attention_mask=mask, past_key_values=cache, max_new_tokens=5)
    assert (rest.tolist(), counts) == (whole.tolist(), [1] * 5)


def test_another_models_cache_is_refused(model, tokenizer):
    with pytest.raises(TypeError, match="only a cache that it returned"):
        model(**encode(tokenizer, ["the"]), past_key_values=transformers.DynamicCache())


@pytest.mark.parametrize("layout", ["left", "right", "default without a mask"])
def test_a_padded_batch_gives_each_text_the_runs_log_probs(exported, model, tokenizer, layout):
    has_mask = layout in ("left", "right")
    ids, mask = encode(tokenizer, TEXTS, padding_side=layout if has_mask else None).values()
    logits = model(ids, mask if has_mask else None).logits
    log_probs = logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    ours = load_model(exported[0])
    for text, row, is_token in zip(TEXTS, log_probs, mask[:, 1:] == 1, strict=True):
        assert row[is_token].tolist() == pytest.approx(score_text(ours, text).log_probs, abs=1e-4)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_generate_takes_a_prompt_longer_than_the_window_with_no_length_given(model, tokenizer):
    prompt = encode(tokenizer, [prose(70)[: model.config.max_seq_len + 5]])
    assert model.generate(**prompt).shape[1] == prompt["input_ids"].shape[1] + 20


def test_losses_of_accumulated_batches_add_up_to_the_runs_loss(exported, model, tokenizer):
    ours, count = load_model(exported[0]), sum(map(len, TEXTS))
    expected = sum(score_text(ours, text).nats for text in TEXTS) / count
    batches = [with_labels(encode(tokenizer, texts)) for texts in (TEXTS, TEXTS[:1], TEXTS[1:])]
    assert model(**batches[0]).loss.item() == pytest.approx(expected)
    accumulated = sum(model(**batch, num_items_in_batch=count).loss for batch in batches[1:])
    assert accumulated.item() == pytest.approx(expected)


def test_an_end_token_in_the_labels_counts_as_a_line_end(model, tokenizer):
    ids = encode(tokenizer, ["the cat .\n"])["input_ids"]
    closed = torch.cat([ids[:, :-1], torch.tensor([[tokenizer.eos_token_id]])], 1)
    assert model(closed, labels=closed).loss == model(ids, labels=ids).loss


def test_trainer_takes_the_same_step_with_and_without_accumulation(model, tokenizer):
    pytest.importorskip("accelerate")
    texts, results = [*TEXTS, "a king"], []
    for steps in (1, 3):
        arguments = transformers.TrainingArguments(
            "out",
            per_device_train_batch_size=len(texts) // steps,
            gradient_accumulation_steps=steps,
            max_steps=1,
            optim="sgd",
            learning_rate=0.1,
            max_grad_norm=0,
            use_cpu=True,
            save_strategy="no",
            remove_unused_columns=False,
        )
        trainer = transformers.Trainer(
            copy.deepcopy(model),
            arguments,
            data_collator=lambda texts: with_labels(encode(tokenizer, texts)),
            train_dataset=texts,
        )
        results.append((trainer.train().training_loss, trainer.model.state_dict()))
        assert trainer.evaluate(texts)["eval_loss"] > 0
    assert_close(*results, atol=1e-5, rtol=0)


def test_hidden_states_are_each_blocks_input_and_the_nets_output(exported, model, tokenizer):
    batch = encode(tokenizer, TEXTS[:2], padding_side="left")
    assert model(**batch).hidden_states is None
    output = model(**batch, output_hidden_states=True)
    assert_close(output.logits, model(**batch).logits)
    own = load_model(exported[0])
    net, ids = own.network.net, torch.tensor(own.tokenizer.encode(f"\n{TEXTS[1]}"))[None, :16]
    assert_close(output.hidden_states[-1][1:, :16], net(ids)[0])
    assert_close(output.hidden_states[-1][0, -3:], net(ids)[0][0, 1:4])  # "the", after padding
    assert len(output.hidden_states) == len(getattr(net, "blocks", ())) + 1
    if not net.recurrent:
        assert_close(output.hidden_states[0][1:, :16], net.input_vectors(ids, None)[0])
