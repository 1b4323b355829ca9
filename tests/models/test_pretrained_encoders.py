"""Real DistilBERT, MPNet and ModernBERT checkpoints from the Hub. Run them with `make test-download`."""

import numpy as np
import pytest
import torch
import transformers

from isotron.data.samples import Sample
from isotron.models import MegatronBertModel
from isotron.models.bert_serving import hidden_states
from tests.models.test_pretrained import LONG_TEXT, assert_within_1e_4, with_its_export

pytestmark = pytest.mark.download

MODERNBERT = "answerdotai/ModernBERT-base"
PROSE = (
    "The harbour was quiet when the ferry came in, an hour late and low in the water. Most of the passengers had slept "
    "through the crossing, and they stood blinking on the quay while the crew unloaded bicycles, crates of lettuce and "
    "a piano. Nobody had come to meet the piano. The harbour master walked around it twice, read the label, and went "
    "inside to telephone the school. By noon it had begun to rain, so three fishermen covered it with a sail and "
    "pushed it up the hill, stopping at every corner to argue about the way. The teacher, who had ordered it two years "
    "earlier and long since given up hope, opened the door with a sandwich in her hand. She played a scale, winced, "
    "and asked whether any of them knew a tuner. One did, but he lived on the mainland and disliked boats."
)
SENTENCES = ["Paris is the capital of [MASK].", "I was charged twice last month, and nobody answers the phone."]
TEXTS = [*SENTENCES, PROSE]


def word_logits(model, tokenizer, texts):
    batch = tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt")
    return model(**batch)[0][batch["attention_mask"].bool()]


@torch.no_grad()
def test_distilbert_has_transformers_word_logits():
    name, texts = "distilbert/distilbert-base-uncased", [*TEXTS, LONG_TEXT[:600]]
    model = MegatronBertModel.restore_from(f"hf://{name}")
    assert model.fill_mask(texts[:1])[0][0][0]["token"] == "france"
    logits = word_logits(model, model.tokenizer.backend, texts)
    for folder in with_its_export(name):
        theirs = transformers.AutoModelForMaskedLM.from_pretrained(folder)
        assert_within_1e_4(logits, word_logits(theirs, model.tokenizer.backend, texts))


@torch.no_grad()
def test_modernbert_has_transformers_hidden_states_embeddings_and_word_probabilities():
    model = MegatronBertModel.restore_from(f"hf://{MODERNBERT}")
    tokenizer = model.tokenizer.backend
    assert model.fill_mask(TEXTS[:1])[0][0][0]["token"] == " France"
    samples = [Sample(origin="", tokens=np.array(ids), labels={}) for ids in tokenizer(SENTENCES).input_ids]
    theirs = transformers.AutoModelForMaskedLM.from_pretrained(MODERNBERT)

    def their_states(text):
        return theirs.model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]

    for text, states in zip(SENTENCES, hidden_states(model._runtime, samples), strict=True):
        assert_within_1e_4(states, their_states(text))
    assert_within_1e_4(model.embed([LONG_TEXT])[0], their_states(LONG_TEXT).mean(0))
    texts = [*TEXTS, LONG_TEXT[:600]]
    assert_within_1e_4(*(word_logits(each, tokenizer, texts).softmax(1) for each in (model, theirs)))


@torch.no_grad()
def test_modernberts_word_logits_differ_from_transformers_only_by_rounding():
    """In fp32 they differ by more than 1e-4 even between transformers' own eager and sdpa attention."""
    model = MegatronBertModel.restore_from(f"hf://{MODERNBERT}")
    tokenizer = model.tokenizer.backend
    assert len(tokenizer(PROSE).input_ids) > 128  # The window.
    ours, exact = (word_logits(model.to(dtype), tokenizer, TEXTS) for dtype in (torch.float32, torch.float64))
    del model
    original, exported = map(transformers.AutoModelForMaskedLM.from_pretrained, with_its_export(MODERNBERT))
    theirs = word_logits(original, tokenizer, TEXTS)
    assert torch.equal(word_logits(exported, tokenizer, TEXTS), theirs)
    assert_within_1e_4(exact, word_logits(original.double(), tokenizer, TEXTS))
    # On AMD processors Isotron's matmuls are oneDNN's, whose rounding error is 1.4 times MKL's.
    assert (ours - exact).abs().mean() < 2 * (theirs - exact).abs().mean()


@torch.no_grad()
def test_a_distilbert_classifies_as_in_transformers():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    texts = ["A warm, funny and clever film.", "I want those two hours back.", LONG_TEXT]
    results = MegatronBertModel.restore_from(f"hf://{name}").classify(texts)
    assert [each["label"] for each in results[:2]] == ["POSITIVE", "NEGATIVE"]
    for folder in with_its_export(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        expected = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits
        assert_within_1e_4([each["logits"] for each in results], expected)


def test_an_mpnet_embeds_as_in_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    name = "sentence-transformers/all-mpnet-base-v2"
    texts = ["A man is eating.", LONG_TEXT, "Ünïcode, and 中文"]
    vectors = MegatronBertModel.restore_from(f"hf://{name}").embed(texts)
    for folder in with_its_export(name):
        assert_within_1e_4(vectors, library.SentenceTransformer(folder, device="cpu").encode(texts, batch_size=1))
