"""A corpus that `isotron preprocess` wrote is trained on with its own tokenizer alone."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from isotron import IsotronError
from isotron.commands.main import main
from isotron.data.corpus.indexed import write_corpus
from tests.support.runs import bare_model

WORDS = ["<unk>", "</s>", "cats", "chase", "mice", "<spare>"]


def tokenizer(folder, words):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", eos_token="</s>").save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def _corpus():
    Path("text.txt").write_text("cats chase mice\n\n" * 40)
    options = ["--output-prefix", "v1.0", "--tokenizer-type", tokenizer("first", WORDS), "--append-eod"]
    main(["preprocess", "--input", "text.txt", *options])


def first_tokens(words):
    settings = ["model.data.data_prefix=v1.0_text_document", f"model.tokenizer.type={tokenizer('second', words)}"]
    (dataset,) = bare_model("gpt_pretrain", *settings)._spec.load_split("train").datasets
    return dataset.sample(0, None).tokens[:4].tolist()


@pytest.mark.parametrize("words", [WORDS, [*WORDS, "dogs"], [*WORDS[:-1], "<tool>"]])
def test_a_tokenizer_that_reads_the_corpus_alike_is_taken(words):
    assert first_tokens(words) == [2, 3, 4, 1]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        (["<unk>", "</s>", "mice", "chase", "cats", "<spare>"], "id 2 stands for 'cats', .* reads as 'mice'"),
        (WORDS[:4], "id 4 stands for 'mice', .* does not have"),
    ],
)
def test_another_tokenizer_is_refused(words, reason):
    with pytest.raises(IsotronError, match=f"v1.0_text_document was written with the tokenizer .*first. Its {reason}"):
        first_tokens(words)


def test_the_record_does_not_hold_for_a_pair_that_another_program_wrote_in_its_place():
    with write_corpus("v1.0_text_document", 6) as writer:
        for _ in range(40):
            writer.add([[4, 3, 2, 1]])
    assert first_tokens(["<unk>", "</s>", "mice", "chase", "cats"]) == [4, 3, 2, 1]


@pytest.mark.parametrize("text", ["", "[]", '{"tokenizer": "", "corpus": "", "tokens": 1}'])
def test_a_damaged_record_is_named(text):
    Path("v1.0_text_document.tokens.json").write_text(text)
    with pytest.raises(IsotronError, match=r"v1.0_text_document.tokens.json cannot be read"):
        first_tokens(WORDS)
