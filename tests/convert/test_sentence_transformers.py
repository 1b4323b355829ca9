"""Embedding models and CrossEncoders give sentence-transformers' own values, here and in their exports."""

import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from isotron import IsotronError
from isotron.commands.main import main
from isotron.models import MegatronBertModel
from tests.convert.encoders import add_modules, edit_json, save_encoder
from tests.support.reference import assert_close
from tests.support.runs import bare_model, train, validate, write_jsonl

TEXTS = ["Short.", "A title[SEP]and more", "A Longer Text, which goes on well beyond every limit there is."]
PAIRS = ["Is it?", "No", "long " * 20]
PROMPTS = {"query": "Q: ", "document": "Passage: ", "topic": "[MASK] "}
WITH_TYPES = ["input_ids", "token_type_ids", "attention_mask"]
ROWS = [{"query": "Who?", "pos": "Ada.", "neg": "Rome."}, {"query": "Where to?", "pos": "To the sea."}]


def save_embedder(model_type="bert", pooling="mean", include_prompt=True, **settings):
    """The library itself writes the folder `source`."""
    save_encoder(model_type, "Model")
    add_modules("model", {"embedding_dimension": 32, "pooling_mode": pooling, "include_prompt": include_prompt})
    model = SentenceTransformer("model", device="cpu", **settings)
    model.max_seq_length = 32
    model.save("source", create_model_card=False)
    return model


def encodings(model):
    calls = [model.encode, model.encode_query, model.encode_document]
    vectors = [call(TEXTS, convert_to_tensor=True) for call in calls]
    return torch.stack([*vectors, model.encode(TEXTS, prompt_name="topic", convert_to_tensor=True)])


def our_encodings(model):
    vectors = [call(TEXTS) for call in (model.embed, model.embed_query, model.embed_document)]
    return torch.stack([*vectors, model.embed(TEXTS, prompt_name="topic")])


@pytest.mark.parametrize(
    ("model_type", "pooling", "include_prompt", "default", "similarity"),
    [
        ("bert", "mean", True, None, "cosine"),
        ("bert", "mean", False, "query", "dot"),
        ("roberta", "max", False, "topic", "euclidean"),
        ("bert", "cls", False, None, "manhattan"),
    ],
)
def test_prompts_and_similarity_are_served_saved_and_exported(model_type, pooling, include_prompt, default, similarity):
    settings = {"prompts": PROMPTS, "default_prompt_name": default, "similarity_fn_name": similarity}
    source = save_embedder(model_type, pooling, include_prompt, **settings)
    expected = encodings(source)
    MegatronBertModel.restore_from("source").save_to("saved")
    model = MegatronBertModel.restore_from("saved")
    assert_close(our_encodings(model), expected)
    assert_close(model.similarity(expected[1], expected[2]), source.similarity(expected[1], expected[2]))

    main(["export", "saved", "out"])
    exported = SentenceTransformer("out", device="cpu")
    assert (exported.prompts, exported.similarity_fn_name) == (source.prompts, similarity)
    assert torch.equal(encodings(exported), expected)


def test_a_prompt_that_cannot_be_used_is_refused():
    save_embedder()
    model = MegatronBertModel.restore_from("source")
    with pytest.raises(IsotronError, match="no prompt named 'querry'"):
        model.embed(TEXTS, prompt_name="querry")
    with pytest.raises(IsotronError, match="not both"):
        model.embed(TEXTS, prompt_name="query", prompt="Q: ")
    with pytest.raises(IsotronError, match="leaves no room for a text"):
        model.embed(TEXTS, prompt="long " * 20)


@pytest.mark.parametrize(
    ("settings", "query_prompt", "document_prompt"),
    [
        ({"prompts": PROMPTS, "default_prompt_name": "topic"}, "Q: ", "Passage: "),
        ({"prompts": {"query": "Q: ", "passage": "P: "}}, "Q: ", "P: "),
        ({"prompts": {"query": "Q: "}, "default_prompt_name": "query"}, "Q: ", ""),
        ({"prompts": {"any": "Text: "}, "default_prompt_name": "any"}, "Text: ", "Text: "),
    ],
)
def test_validation_and_the_export_have_the_prompts_of_training(settings, query_prompt, document_prompt):
    source = save_embedder(include_prompt=False, **settings)
    queries = source.encode([row["query"] for row in ROWS], prompt=query_prompt)
    documents = source.encode(["Ada.", "To the sea.", "Rome."], prompt=document_prompt)
    expected = torch.nn.functional.cross_entropy(20 * source.similarity(queries, documents), torch.arange(2))
    files = f"model.data.validation_ds.file_names=[{write_jsonl('rows.jsonl', ROWS)}]"
    metrics = validate("bert_embed", "model.restore_from_path=source", files)
    assert metrics["val_loss"] == pytest.approx(expected.item(), rel=1e-5)

    bare_model("bert_embed", "model.restore_from_path=source", files.replace("validation", "train")).save_to("saved")
    main(["export", "saved", "out"])
    exported = SentenceTransformer("out", device="cpu")
    assert (exported.encode_query([row["query"] for row in ROWS]) == queries).all()
    assert (exported.encode_document(["Ada.", "To the sea.", "Rome."]) == documents).all()


@pytest.mark.parametrize(("scheme", "export_format"), [("none", "huggingface"), ("lora", "peft")])
def test_prompts_from_keys_join_the_restored_ones_and_travel(scheme, export_format):
    save_embedder(prompts=PROMPTS)
    keys = ['model.prompts.query="Find: "', "model.default_prompt_name=document", "model.include_prompt=false"]
    keys += [f"model.data.train_ds.file_names=[{write_jsonl('rows.jsonl', ROWS)}]", "trainer.max_steps=2"]
    trained = train("bert_embed", "run", "model.restore_from_path=source", f"model.peft.peft_scheme={scheme}", *keys)
    main(["export", "run/model", "out", "--format", export_format])
    exported = SentenceTransformer("out", device="cpu")
    assert exported.prompts == PROMPTS | {"query": "Find: "}
    assert (exported.default_prompt_name, exported[1].include_prompt) == ("document", False)
    for model in (trained, MegatronBertModel.restore_from("run/model"), MegatronBertModel.restore_from("out")):
        assert_close(our_encodings(model), encodings(exported))


@pytest.mark.parametrize(
    ("config", "labels"),
    [
        ({}, ["score"]),
        ({"problem_type": "multi_label_classification"}, ["score"]),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, ["score"]),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}}, ["score"]),
        ({"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Sigmoid"}}, ["a", "b"]),
    ],
)
def test_a_cross_encoder_keeps_its_activation_and_length(config, labels):
    save_encoder("bert", "ForSequenceClassification", labels=labels)
    edit_json("model/config.json", **config)
    edit_json("model/tokenizer_config.json", model_max_length=24, model_input_names=WITH_TYPES)
    assert_same_scores(CrossEncoder("model", device="cpu"), "model")


def test_a_cross_encoder_keeps_its_named_prompts():
    save_encoder("bert", "ForSequenceClassification", labels=["score"])
    source = CrossEncoder(
        "model", device="cpu", prompts={"web": "Q: "}, activation_fn=torch.nn.Identity(), max_length=30
    )
    source.save("source", create_model_card=False)
    assert assert_same_scores(source, "source").prompts == {"web": "Q: "}


def test_a_pair_has_one_token_type_if_the_tokenizer_returns_none():
    save_encoder("bert", "ForSequenceClassification", labels=["score"])
    edit_json("model/tokenizer_config.json", model_input_names=["input_ids", "attention_mask"])
    assert_same_scores(CrossEncoder("model", device="cpu"), "model")


def assert_same_scores(source, folder):
    """Check the saved model and its export against the source, and return the export."""
    pairs = list(zip(TEXTS, PAIRS, strict=True))
    expected = source.predict(pairs, convert_to_tensor=True)
    MegatronBertModel.restore_from(folder).save_to("saved")
    main(["export", "saved", "out"])
    for name in ("saved", "out"):
        results = MegatronBertModel.restore_from(name).classify(TEXTS, PAIRS)
        assert_close(torch.tensor([each["score"] for each in results]), expected)
    exported = CrossEncoder("out", device="cpu")
    assert_close(exported.predict(pairs, convert_to_tensor=True), expected)
    return exported


@pytest.mark.parametrize(("labels", "is_probability"), [((0, 1), True), ((-2.5, 4), False)])
def test_a_trained_head_gets_a_sigmoid_only_if_it_learnt_a_probability(labels, is_probability):
    save_encoder("bert", "ForSequenceClassification", labels=["score"])
    rows = write_jsonl("rows.jsonl", [{"query": "a", "passage": "b", "label": label} for label in labels])
    model = bare_model("bert_classify", "model.restore_from_path=model", f"model.data.train_ds.file_names=[{rows}]")
    model.save_to("saved")
    main(["export", "saved", "out"])
    (result,) = model.classify(["a"], ["b"])
    logits = torch.tensor(result["logits"])
    expected = logits.sigmoid() if is_probability else logits
    assert_close(torch.tensor([result["score"]]), expected)
    assert_close(CrossEncoder("out", device="cpu").predict([("a", "b")], convert_to_tensor=True), expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"activation_fn": "torch.nn.modules.activation.Mish"}, "ends with a Mish"),
        ({"prompts": {"web": "Q: "}, "default_prompt_name": "web"}, "before every pair"),
    ],
)
def test_a_cross_encoder_that_would_score_otherwise_is_refused(settings, message):
    save_encoder("bert", "ForSequenceClassification", labels=["score"])
    edit_json("model/config_sentence_transformers.json", **settings)
    with pytest.raises(IsotronError, match=message):
        MegatronBertModel.restore_from("model")
