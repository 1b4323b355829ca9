"""BERT, RoBERTa and XLM-R with each of their heads, to and from transformers and sentence-transformers."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from isotron.commands.main import main
from isotron.configs.architecture import BertHead
from isotron.convert.source import open_any
from isotron.errors import IsotronError, warn_once
from isotron.models import MegatronBertModel
from tests.convert.encoders import LABELS, POSITIONS, PREFIXES, add_modules, edit_json, inputs, save_encoder
from tests.convert.test_export import load_whole
from tests.support.covering import slow_except
from tests.support.reference import assert_close, randomised
from tests.support.runs import bare_model

ENDINGS = ["Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"]
# MegatronBert has BERT's heads, and XLM-R has RoBERTa's.
QUICK_HEADS = [(model_type, ending, {}) for model_type in ("bert", "roberta") for ending in ENDINGS]
QUICK_HEADS += [("megatron-bert", "ForMaskedLM", {}), ("xlm-roberta", "ForSequenceClassification", {})]
TEXTS = ["Short.", "A Longer Text, which goes on well beyond every limit there is."]
MEAN = {"word_embedding_dimension": 32, "pooling_mode_mean_tokens": True}


@pytest.fixture(autouse=True)
def _with_every_warning():
    warn_once.cache_clear()


def architecture_of(folder):
    return open_any(str(folder), "the path").architecture


def exported_as_it_came(model, theirs, batch):
    """Export `model` to the folder `out`, check that it equals the original in the folder `model`, and return it."""
    model.save_to("saved")
    main(["export", "saved", "out"])
    exported = load_whole("out").double()
    assert type(exported) is type(theirs)
    assert load_file("out/model.safetensors").keys() == load_file("model/model.safetensors").keys()
    assert torch.equal(exported(**batch)[0], theirs(**batch)[0])
    return exported


def assert_same_outputs(model, theirs):
    batch = inputs()
    ours = model(**batch)
    ours = ours[0] if isinstance(ours, tuple) else ours
    expected = theirs(**batch)[0]
    is_read = batch["attention_mask"].bool() if expected.ndim == 3 else slice(None)
    assert_close(ours[is_read], expected[is_read])


def rewrite_tensors(change):
    path = "model/model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)


@pytest.mark.parametrize(
    ("model_type", "ending", "options"),
    [
        *slow_except([(model_type, ending, {}) for model_type in PREFIXES for ending in ENDINGS], QUICK_HEADS),
        ("bert", "ForPreTraining", {}),
        ("bert", "ForSequenceClassification", {"problem_type": "multi_label_classification"}),
        ("roberta", "ForSequenceClassification", {"problem_type": "regression", "labels": ["score"]}),
        ("roberta", "ForMaskedLM", {"hidden_act": "gelu_new"}),
        ("roberta", "ForMaskedLM", {"hidden_act": "relu", "tie_word_embeddings": False}),
    ],
)
def test_each_head_has_transformers_outputs_and_is_exported_as_it_came(model_type, ending, options):
    theirs = save_encoder(model_type, ending, **options)
    model = MegatronBertModel.restore_from("model")
    assert_same_outputs(model, theirs)

    exported = exported_as_it_came(model, theirs, inputs())
    assert architecture_of("out") == architecture_of("model")
    if ending.endswith("Classification"):
        labels = tuple(options.get("labels", LABELS))
        assert architecture_of("saved").head.labels == labels
        assert exported.config.id2label == dict(enumerate(labels))
        assert exported.config.label2id == {name: number for number, name in enumerate(labels)}
        assert exported.config.problem_type == options.get("problem_type")


def test_a_masked_word_bert_drops_its_pooler_and_keeps_its_head_whatever_class_it_names():
    save_encoder("bert", "ForPreTraining")
    rewrite_tensors(lambda tensors: {name: each for name, each in tensors.items() if "seq_relationship" not in name})
    edit_json("model/config.json", architectures=["BertForSequenceClassification"])
    source = open_any("model", "the path")
    assert source.architecture.add_lm_head
    assert source.architecture.head is None
    assert not source.architecture.has_pooler
    assert "pooler.dense.weight" not in source.own_tensors


def test_a_bare_encoder_may_have_a_prefix_and_no_pooler():
    theirs = save_encoder("roberta", "Model", pooler=False)
    rewrite_tensors(lambda tensors: {f"roberta.{name}": each for name, each in tensors.items()})
    assert not architecture_of("model").has_pooler
    assert_same_outputs(MegatronBertModel.restore_from("model"), theirs)


def test_labels_follow_their_numbers_and_not_the_order_in_the_file():
    save_encoder("bert", "ForTokenClassification", labels="abcdefghijkl")
    edit_json("model/config.json", id2label=dict(sorted((str(i), name) for i, name in enumerate("abcdefghijkl"))))
    assert architecture_of("model").head.labels == tuple("abcdefghijkl")


@pytest.mark.parametrize(
    ("ending", "head"),
    [
        ("ForQuestionAnswering", "qa_outputs"),
        ("ForMultipleChoice", "classifier"),
        ("ForNextSentencePrediction", "cls.seq_relationship"),
    ],
)
def test_another_head_is_left_out_with_a_warning(ending, head, caplog):
    theirs = save_encoder("bert", ending)
    assert_same_outputs(MegatronBertModel.restore_from("model"), theirs.bert)
    assert f"the head {head} of this Bert{ending}" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"is_decoder": True}, "is_decoder is True"),
        ({"position_embedding_type": "relative_key"}, "position_embedding_type is 'relative_key'"),
        ({"pad_token_id": None}, "pad_token_id is None"),
        ({"id2label": {"0": "a", "1": "a", "2": "b"}}, "a different name for each output"),
        ({"id2label": {"1": "a", "2": "b", "3": "c"}}, "numbered from 0"),
        ({"id2label": {"0": "a", "1": "b"}}, "classifier.weight"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(changes, message):
    save_encoder("roberta", "ForTokenClassification")
    edit_json("model/config.json", **changes)
    with pytest.raises(SystemExit, match=message):
        main(["export", "model", "out"])


@pytest.mark.parametrize("ending", [*ENDINGS, "ForPreTraining"])
def test_without_weights_the_class_tells_the_heads(ending):
    save_encoder("bert", ending)
    expected = architecture_of("model")
    rewrite_tensors(lambda tensors: {})
    assert architecture_of("model") == expected


_POOLED = {"mean": lambda x: x.mean(0), "cls": lambda x: x[0], "max": lambda x: x.amax(0), "lasttoken": lambda x: x[-1]}


def embeddings(folder, pooling, normalize, **cut):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder).double()
    states = [model(**tokenizer(text, truncation=True, return_tensors="pt", **cut))[0][0] for text in TEXTS]
    vectors = torch.stack([_POOLED[pooling](each) for each in states])
    return torch.nn.functional.normalize(vectors) if normalize else vectors


@pytest.mark.parametrize(
    ("model_type", "config", "pooling", "normalize", "length_file", "length"),
    [
        ("bert", MEAN, "mean", True, "sentence_bert_config.json", 20),
        ("bert", {"pooling_mode_cls_token": True}, "cls", False, "sentence_bert_config.json", POSITIONS),
        ("roberta", {"pooling_mode": "max", "include_prompt": True}, "max", True, "tokenizer_config.json", 16),
        ("xlm-roberta", {"pooling_mode": ["lasttoken"]}, "lasttoken", False, None, None),
    ],
)
def test_an_embedding_model_keeps_its_pooling_and_length(model_type, config, pooling, normalize, length_file, length):
    save_encoder(model_type, "Model")
    add_modules("model", config, *(["Normalize"] if normalize else []))
    if length_file:
        key = "model_max_length" if "tokenizer" in length_file else "max_seq_length"
        edit_json(f"model/{length_file}", **{key: length})
    head = BertHead(task="embed", pooling=pooling, normalize=normalize, max_seq_length=length)
    assert architecture_of("model").head == head
    expected = embeddings("model", pooling, normalize, max_length=length or POSITIONS)
    assert_close(MegatronBertModel.restore_from("model").embed(TEXTS), expected)

    main(["export", "model", "out"])
    assert architecture_of("out") == architecture_of("model")
    assert torch.equal(embeddings("out", pooling, normalize), expected)


def test_do_lower_case_goes_into_the_tokenizer():
    save_encoder("bert", "Model")
    add_modules("model", MEAN)
    expected = MegatronBertModel.restore_from("model").embed(["some words"])
    edit_json("model/sentence_bert_config.json", do_lower_case=True)
    main(["export", "model", "out"])
    for folder in ("model", "out"):
        assert torch.equal(MegatronBertModel.restore_from(folder).embed(["Some WORDS"]), expected)


@pytest.mark.parametrize(
    ("more", "file", "changes", "message"),
    [
        (["Dense", "Normalize"], "1_Pooling/config.json", {}, r"has Transformer \+ Pooling \+ Dense"),
        ([], "1_Pooling/config.json", {"pooling_mode_max_tokens": True}, "pools by mean and max"),
        ([], "1_Pooling/config.json", {"pooling_mode": "weightedmean"}, "pools by weightedmean"),
        (["Normalize"], "2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ([], "sentence_bert_config.json", {"query_length": 8}, "query_length"),
        ([], "sentence_bert_config.json", {"max_seq_length": "long"}, "should be 1 or more"),
        ([], "config_sentence_transformers.json", {"truncate_dim": 8}, "truncate_dim"),
        ([], "config_sentence_transformers.json", {"default_prompt_name": "q"}, "no prompt has that name"),
        ([], "config_sentence_transformers.json", {"prompts": ["Q: "]}, "each name to a string"),
        ([], "config_sentence_transformers.json", {"similarity_fn_name": "maxsim"}, "'maxsim'"),
    ],
)
def test_modules_that_cannot_be_honoured_are_named(more, file, changes, message):
    save_encoder("bert", "Model")
    add_modules("model", MEAN, *more)
    edit_json(f"model/{file}", **changes)
    with pytest.raises(IsotronError, match=message):
        architecture_of("model")


def test_a_module_with_code_of_its_own_is_refused_whatever_its_name():
    save_encoder("bert", "Model")
    add_modules("model", MEAN, package="custom")
    with pytest.raises(IsotronError, match=r"custom\.Pooling"):
        architecture_of("model")


def test_a_masked_word_head_gives_way_only_to_a_dense_pooling(caplog):
    save_encoder("bert", "ForMaskedLM")
    add_modules("model", {"pooling_mode": "cls"})
    assert_close(MegatronBertModel.restore_from("model").embed(TEXTS), embeddings("model", "cls", False, max_length=40))

    modules = Path("model/modules.json")
    modules.write_text(modules.read_text().replace(".Pooling", ".SpladePooling"))
    assert architecture_of("model").predicts_tokens
    assert "is not a dense embedding model" in caplog.text


def export_own_shape(recipe):
    model = bare_model(recipe).eval()
    randomised(model._runtime.engine.chunks, std=0.07)
    model.save_to("saved")
    main(["export", "saved", "out"])
    return model, transformers.AutoTokenizer.from_pretrained("out")


def test_a_classifier_of_ones_own_reads_pairs_alike_in_transformers():
    model, tokenizer = export_own_shape("bert_classify")
    theirs = load_whole("out").double()
    assert type(theirs) is transformers.MegatronBertForSequenceClassification
    pairs = ["Is it?", "long " * 200]
    expected = theirs(**tokenizer(TEXTS, pairs, padding=True, truncation=True, return_tensors="pt")).logits
    results = model.classify(TEXTS, pairs)
    assert_close(torch.tensor([each["logits"] for each in results]), expected)
    assert [each["label"] for each in results] == [theirs.config.id2label[i] for i in expected.argmax(1).tolist()]


def test_a_tagger_with_a_byte_level_tokenizer_reads_split_words_alike_in_transformers():
    model, tokenizer = export_own_shape("bert_tag")
    theirs = load_whole("out").double()
    words = ["Ada", "saw", "Zürich", "."]
    encoded = tokenizer(words, is_split_into_words=True, return_tensors="pt")
    firsts = [encoded.word_ids().index(number) for number in range(len(words))]
    expected = theirs(**encoded).logits[0, firsts].softmax(1).max(1)
    for tagger in (model, MegatronBertModel.restore_from("out")):
        (tagged,) = tagger.tag([words])
        assert [word["tag"] for word in tagged] == [theirs.config.id2label[i] for i in expected.indices.tolist()]
        assert_close(torch.tensor([word["probability"] for word in tagged]), expected.values)


def test_an_embedding_model_of_ones_own_embeds_alike_in_transformers():
    model, _ = export_own_shape("bert_embed")
    assert architecture_of("out") == architecture_of("saved")
    assert_close(model.embed(TEXTS), embeddings("out", "mean", normalize=True))
