"""Real DistilBERT, MPNet and ModernBERT checkpoints from the Hub. Run them with `make test-download`."""

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama
from transformers.models.modernbert import modeling_modernbert

from isotron.models import MegatronBertModel
from tests.models.test_pretrained import LONG_TEXT, assert_within_1e_4, with_its_export

pytestmark = pytest.mark.download


@torch.no_grad()
@pytest.mark.parametrize(
    ("name", "answer", "dtype"),
    [
        ("distilbert/distilbert-base-uncased", "france", torch.float32),
        # In fp32, a few of its logits differ by 7e-3 between transformers' own eager and sdpa attention.
        ("answerdotai/ModernBERT-base", " France", torch.float64),
    ],
)
def test_a_masked_word_model_has_transformers_logits(name, answer, dtype, monkeypatch):
    # Llama's rotation is the same as ModernBERT's, but does not round the queries and keys to fp32.
    monkeypatch.setattr(modeling_modernbert, "apply_rotary_pos_emb", modeling_llama.apply_rotary_pos_emb)
    texts = ["Paris is the capital of [MASK].", LONG_TEXT[:600]]
    model = MegatronBertModel.restore_from(f"hf://{name}").to(dtype)
    assert model.fill_mask(texts[:1])[0][0][0]["token"] == answer
    batch = model.tokenizer.backend(texts, padding=True, return_token_type_ids=False, return_tensors="pt")
    is_read = batch["attention_mask"].bool()
    assert is_read.shape[1] > 128  # ModernBERT's window.
    logits, _ = model(**batch)
    del model
    for folder in with_its_export(name):
        expected = transformers.AutoModelForMaskedLM.from_pretrained(folder, dtype=dtype)(**batch).logits
        assert_within_1e_4(logits[is_read], expected[is_read])


@torch.no_grad()
def test_modernbert_embeds_a_text_of_many_windows_as_in_transformers():
    name = "answerdotai/ModernBERT-base"
    model = MegatronBertModel.restore_from(f"hf://{name}")
    encoded = model.tokenizer.backend(LONG_TEXT, return_tensors="pt")
    assert encoded.input_ids.shape[1] > 512
    expected = transformers.AutoModel.from_pretrained(name)(**encoded).last_hidden_state.mean(1)
    assert_within_1e_4(model.embed([LONG_TEXT]), expected)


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
