"""Real checkpoints from the Hub. Run them with `make test-download`."""

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download

from isotron.commands.main import main
from isotron.models import MegatronBertModel, MegatronT5Model
from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, on_rows, take_steps, write_jsonl

pytestmark = pytest.mark.download


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_step_equals_transformers(name):
    (step,) = take_steps(
        "gpt_sft", f"model.restore_from_path=hf://{name}", *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS))
    )
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    reference.expected_step(folder, UNEVEN_ROWS).check(step, tolerance=1e-4)


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_answers_as_in_transformers(name):
    prompt, model = "translate English to German: The house is small.", MegatronT5Model.restore_from(f"hf://{name}")
    inputs = model.tokenizer.backend(prompt, return_tensors="pt")
    expected = transformers.T5ForConditionalGeneration.from_pretrained(name).generate(**inputs, max_new_tokens=30)
    assert model.generate([prompt])["token_ids"] == expected[:, 1:].tolist()


def test_bert_fills_a_mask():
    model = MegatronBertModel.restore_from("hf://google-bert/bert-base-uncased")
    assert model.fill_mask(["Paris is the capital of [MASK]."])[0][0][0]["token"] == "france"


LONG_TEXT = " ".join(f"In {1500 + i}, a ship left Lisbon with {i} barrels." for i in range(60))


def assert_within_1e_4(ours, theirs):
    ours = torch.as_tensor(ours).detach()
    theirs = torch.as_tensor(theirs).detach()
    print(f"Largest difference: {(ours - theirs).abs().max():.1e}")
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4, check_dtype=False)


def with_its_export(name):
    main(["export", f"hf://{name}", "out"])
    return name, "out"


def test_a_tagger_tags_as_in_transformers():
    name = "dslim/bert-base-NER"
    words = ["Wolfgang", "Schäuble", "flew", "from", "Baden-Württemberg", "to", "the", "U.N.", "in", "New", "York"]
    text = "Ada Lovelace didn't work for Siemens in Zürich, or did she?"
    results = MegatronBertModel.restore_from(f"hf://{name}").tag([words, text])
    assert [word["tag"] for word in results[0][:3]] == ["B-PER", "I-PER", "O"]
    for folder in with_its_export(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        theirs = transformers.AutoModelForTokenClassification.from_pretrained(folder)
        for given, tagged in zip([words, text], results, strict=True):
            encoded = tokenizer(given, is_split_into_words=given is words, return_tensors="pt")
            numbers = encoded.word_ids()
            firsts = [numbers.index(number) for number in range(numbers[-2] + 1)]
            best = theirs(**encoded).logits[0, firsts].softmax(1).max(1)
            assert [word["tag"] for word in tagged] == [theirs.config.id2label[i] for i in best.indices.tolist()]
            assert_within_1e_4([word["probability"] for word in tagged], best.values)


def test_a_reranker_scores_as_a_cross_encoder():
    library = pytest.importorskip("sentence_transformers")
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    pairs = [
        ("How many people live in Berlin?", "Berlin has about 3.7 million inhabitants."),
        ("How many people live in Berlin?", "Bees make honey."),
        ("When did ships leave Lisbon?", LONG_TEXT),
        (LONG_TEXT, "Ships"),
        (LONG_TEXT[:1500], LONG_TEXT),
        (LONG_TEXT, LONG_TEXT[:1500]),
    ]
    model = MegatronBertModel.restore_from(f"hf://{name}")
    assert len(model.tokenizer.text_to_ids(LONG_TEXT)) > 512
    scores = [result["label"] for result in model.classify(*zip(*pairs, strict=True))]
    for folder in with_its_export(name):
        assert_within_1e_4(scores, library.CrossEncoder(folder, device="cpu").predict(pairs))


def test_roberta_has_transformers_logits_and_fills_a_mask_alike():
    name = "FacebookAI/roberta-base"
    texts = ["The capital of France is <mask>.", "She poured a <mask> of tea, and sat down by the window to read."]
    model = MegatronBertModel.restore_from(f"hf://{name}")
    filled = model.fill_mask(texts)
    assert filled[0][0][0]["token"] == " Paris"
    for folder in with_its_export(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        expected = transformers.AutoModelForMaskedLM.from_pretrained(folder)(**batch).logits
        is_read = batch["attention_mask"].bool()
        assert_within_1e_4(model(**batch)[0][is_read], expected[is_read])
        best = expected[batch["input_ids"] == tokenizer.mask_token_id].softmax(1).topk(5)
        assert [[each["token_id"] for each in mask] for (mask,) in filled] == best.indices.tolist()
        assert_within_1e_4([[each["probability"] for each in mask] for (mask,) in filled], best.values)


def test_an_embedding_model_embeds_as_in_sentence_transformers():
    library = pytest.importorskip("sentence_transformers")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A man is eating.", "  Spaces on both sides \n", LONG_TEXT, "Ünïcode, and 中文"]
    vectors = MegatronBertModel.restore_from(f"hf://{name}").embed(texts)
    for folder in with_its_export(name):
        assert_within_1e_4(vectors, library.SentenceTransformer(folder, device="cpu").encode(texts))
