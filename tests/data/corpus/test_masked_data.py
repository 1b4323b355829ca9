"""BERT's and T5's pretraining samples."""

from pathlib import Path

import numpy as np
import pytest
import transformers

from isotron import IsotronError
from isotron.commands.main import main
from isotron.data.corpus.corruption import TokenKinds
from isotron.data.corpus.indexed import IndexedCorpus
from isotron.data.text.tokenizer import Tokenizer, byte_tokenizer
from isotron.models import MegatronBertModel
from tests.support.runs import bare_model, logged, train, write_jsonl

TEXTS = [" ".join(f"Word{i} follows {j} here." for j in range(2 + i % 7)) for i in range(12)] + ["x" * 150]


def corpus(texts, *flags):
    write_jsonl("text.jsonl", [{"text": text} for text in texts])
    main(["preprocess", "--input", "text.jsonl", "--output-prefix", "c", "--tokenizer-library", "byte-level", *flags])
    return str(next(Path().glob("c_text_*.idx")).with_suffix(""))


def dataset(recipe, prefix, *overrides):
    settings = [f"model.data.data_prefix={{train:{prefix}}}", "model.data.seq_length=64", *overrides]
    model = bare_model(recipe, *settings)
    return model._spec.load_split("train").datasets[0], model.tokenizer


def test_sentences_are_split_without_losing_text():
    sentences = [" Dr. J. Doe paid 3.50, e.g. in cash.", ' "Why?"', " Élan!", "\n好。", "是"]
    written = IndexedCorpus(corpus(["".join(sentences).lstrip()], "--split-sentences"), "")
    assert written.name == "c_text_sentence"
    pieces = np.split(written.read(0, written.num_tokens), written.sequence_starts[1:-1])
    assert [byte_tokenizer().ids_to_text(piece) for piece in pieces] == sentences


def test_bert_samples_hold_every_token_once_and_say_truly_whether_they_were_swapped():
    samples, tokenizer = dataset("bert_pretrain", corpus(TEXTS, "--split-sentences"))
    texts, orders = [], []
    for sample in (samples.sample(index, 0) for index in range(len(samples))):
        original = np.where(sample.labels["lm"] >= 0, sample.labels["lm"], sample.tokens)
        first, second = (tokenizer.ids_to_text(original[sample.token_types == kind]) for kind in (0, 1))
        assert first.startswith("[CLS]")
        assert len(original) <= 64
        halves = [first.removeprefix("[CLS]").removesuffix("[SEP]"), second.removesuffix("[SEP]")]
        orders.append(sample.labels["sop"][0])
        texts += halves[::-1] if orders[-1] == 1 else halves
    assert "".join(texts) == " " + " ".join(TEXTS)
    assert set(orders) == {0, 1, -100}


def test_bert_masks_whole_words_by_sample_and_epoch():
    samples, tokenizer = dataset("bert_pretrain", corpus(TEXTS[:-1], "--split-sentences"))
    drawn = [samples.sample(index, epoch) for index in range(len(samples)) for epoch in range(20)]
    tokens, labels = (np.concatenate(each) for each in zip(*((s.tokens, s.labels["lm"]) for s in drawn), strict=True))
    chosen, text = labels >= 0, np.array(tokenizer.backend.convert_ids_to_tokens(np.where(labels >= 0, labels, tokens)))
    inside_word = np.isin(text, list("abcdefghijklmnopqrstuvwxyz")).nonzero()[0]
    assert (chosen[inside_word] == chosen[inside_word - 1]).mean() > 0.99  # Except where no word fits the budget.
    assert 0.11 < chosen.mean() < 0.16
    assert (tokens[chosen] == tokenizer.backend.mask_token_id).mean() == pytest.approx(0.8, abs=0.03)
    assert (tokens[chosen] == labels[chosen]).mean() == pytest.approx(0.1, abs=0.03)
    assert np.array_equal(samples.sample(0, 1).tokens, drawn[1].tokens)
    assert not np.array_equal(drawn[0].tokens, drawn[1].tokens)


def test_wordpiece_words():
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "un", "##believ", "##able", "!"]
    tokenizer = Tokenizer(transformers.BertTokenizer({name: i for i, name in enumerate(names)}))
    starts, stops = TokenKinds.of(tokenizer, len(names), whole_words=True).words(np.array([2, 5, 6, 7, 8, 3, 7]))
    assert list(zip(starts, stops, strict=True)) == [(1, 4), (4, 5), (6, 7)]


def test_sentence_order_needs_sentences_and_can_be_switched_off():
    prefix = corpus(["One.", "Two.", "Three."])
    with pytest.raises(IsotronError, match=r"two sentences.*\n?.*--split-sentences.*bert_binary_head=false"):
        dataset("bert_pretrain", prefix)
    train("bert_pretrain", "run", f"model.data.data_prefix={{train:{prefix}}}", "model.bert_binary_head=false")
    assert logged("run", "reduced_train_loss") == logged("run", "reduced_lm_train_loss") != {}
    assert MegatronBertModel.restore_from("run/model")._spec.architecture.bert_binary_head is False

    train(
        "bert_pretrain",
        "more",
        "model.restore_from_path=run/model",
        "trainer.max_steps=1",
        "trainer.limit_val_batches=0",
        "model.bert_binary_head=true",
    )
    parts = [logged("more", f"reduced_{term}_train_loss")[1] for term in ("lm", "sop")]
    assert logged("more", "reduced_train_loss")[1] == pytest.approx(sum(parts))
    assert parts[1] == pytest.approx(np.log(2), abs=0.05)


@pytest.mark.parametrize("target_length", [14, 64])
def test_t5_spans_put_back_give_the_text(target_length):
    settings = ["model.data.shuffle_documents=false", f"model.data.seq_length_dec={target_length}"]
    samples, tokenizer = dataset("t5_pretrain", corpus(TEXTS), *settings)
    restored, hidden = [], 0
    for sample in (samples.sample(index, 0) for index in range(len(samples))):
        *target, end = sample.labels["lm"]
        assert end == sample.source[-1] == tokenizer.eos_id
        assert list(sample.tokens) == [tokenizer.backend.pad_token_id, *target]
        assert len(sample.tokens) <= target_length
        starts = np.flatnonzero(np.isin(target, tokenizer.sentinel_ids))
        spans = {span[0]: list(span[1:]) for span in np.split(target, starts[1:])}
        assert list(spans) == tokenizer.sentinel_ids[: len(spans)]
        restored += [each for token in sample.source[:-1] for each in spans.get(token, [token])]
        hidden += len(target) - len(spans)
    assert tokenizer.ids_to_text(restored) == "".join(TEXTS)
    assert 0.08 < hidden / len(restored) < 0.16
