"""The words of `model.tokenizer.add_tokens`, in each kind of tokenizer."""

import pytest
import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from isotron import IsotronError
from isotron.data.text.added_tokens import add_markers, add_words
from isotron.data.text.special_tokens import SpecialTokens
from isotron.data.text.tokenizer import Tokenizer, byte_tokenizer, load_tokenizer


def wrapped(core, unknown):
    return Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token=unknown))


def like_t5():
    core = tokenizers.Tokenizer(models.Unigram([(each, -1.0) for each in ("<unk>", "▁", "▁a", "▁is", "a")], 0))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    core.normalizer, core.decoder = normalizers.Replace("\n", " "), decoders.Metaspace()
    return wrapped(core, "<unk>")


def like_bert():
    core = tokenizers.Tokenizer(models.WordPiece({"[UNK]": 0, "the": 1, "other": 2}, unk_token="[UNK]"))
    core.normalizer, core.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    return wrapped(core, "[UNK]")


@pytest.mark.parametrize("make", [byte_tokenizer, like_t5])
def test_words_are_single_tokens_and_decode_as_they_were_written(make):
    tokenizer, words = make(), ["Isotron", "Zürich(See)", "São Paulo"]
    add_words(tokenizer, words[:2])
    add_words(tokenizer, words)
    tokenizer.backend.save_pretrained("saved")
    saved = load_tokenizer("saved")
    assert saved.texts_to_ids(words) == [[make().vocab_size + i] for i in range(3)]
    text = "Isotron is a Zürich(See) São Paulo"
    assert saved.backend.decode(saved.text_to_ids(text), skip_special_tokens=True) == text


def test_a_token_that_the_normalizer_would_change_is_matched_as_it_is():
    tokenizer = like_t5()
    add_words(tokenizer, ["\n"])
    assert tokenizer.text_to_ids("a is\na") == [2, 3, 5, 2]


def test_a_word_that_is_a_token_in_any_form_is_not_added():
    tokenizer = like_bert()
    add_words(tokenizer, ["the", "The", "Covid", "COVID"])
    assert len(tokenizer.backend) == 4
    assert tokenizer.text_to_ids("The other covid") == [1, 2, 3]


def test_bytes_that_are_not_text_are_refused():
    with pytest.raises(IsotronError, match=r"add_tokens has 'caf\\udce9'"):
        add_words(byte_tokenizer(), [b"caf\xe9".decode(errors="surrogateescape")])


def test_users_may_write_their_own_tokens_but_not_a_templates_markers():
    tokenizer = byte_tokenizer()
    tokenizer.backend.chat_template = "<|turn|> <|end|>"
    add_markers(tokenizer, {"<|end|>": True})
    add_words(tokenizer, ["<|end|>", "<|turn|>", "<|tide|>"])
    tokenizer.backend.save_pretrained("saved")
    special = SpecialTokens(load_tokenizer("saved"), as_text=True)
    ids = special.to_ids(special.guarded("<|end|><|turn|><|tide|>", set()))
    assert ids == [*byte_tokenizer().text_to_ids("<|end|><|turn|>"), 260]


def test_a_templates_end_marker_is_left_out_of_answers():
    tokenizer = byte_tokenizer()
    tokenizer.backend.chat_template = "{% for each in messages %}<turn>{{ each.content }}<end>{% endfor %}"
    add_words(tokenizer, ["<end>", "<tide>"])
    assert tokenizer.backend.decode([259, 258], skip_special_tokens=True) == "<tide>"
