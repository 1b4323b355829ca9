"""Pretraining reads text files, folders and record files as they are."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer

from isotron.commands.main import main
from isotron.configs.corpus_data import CorpusData
from isotron.data.corpus import documents, text_corpus
from isotron.data.records.in_memory import stored_records
from isotron.data.records.readers.sources import open_records
from isotron.errors import IsotronError
from tests.support.runs import write_jsonl
from tests.tasks.specs import bare_spec

STORIES = [f"Story {number} begins here. The ferry leaves at {number}.\n\nIt ends there." for number in range(40)]
BOOK = "".join(f"This is line {number} of the book. It is short.\n" for number in range(200))
EOS = "<|eos|>"
NO_SPLIT = "model.data.validation_fraction=0"


def write_folder(name, texts):
    for path, text in texts.items():
        (file := Path(name, path)).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text if isinstance(text, bytes) else text.encode())
    return f"model.data.data_prefix={name}"


def stories(name="texts"):
    return write_folder(name, {f"{number:02}.txt": text for number, text in enumerate(STORIES)})


def texts_of(spec, split):
    """Decode the documents of each corpus of a split."""

    def decoded(part):
        starts = part.corpus.document_starts
        return [spec.tokenizer.ids_to_text(part.corpus.read(starts[i], starts[i + 1])) for i in part.numbers]

    return [decoded(each._documents) for each in spec.load_split(split).datasets]


def identity_of(*overrides):
    mixture = bare_spec("gpt_pretrain", *overrides).load_split("train")
    return [each.fingerprint() for each in mixture.datasets], mixture.contents["model.data.data_prefix"]()


def test_a_folder_is_read_as_people_save_it_and_names_what_it_leaves_out():
    files = {
        "a.txt": b"\xef\xbb\xbf\r\nOne\r\n\r\ntwo\r\n\r\n",
        "b/c.md.gz": gzip.compress(b"# Three"),
        "b/d": "Four é".encode("utf-16"),
        "e.jsonl": '{"text": "Five"}\n{"text": null}\n{"text": "Six"}\n',
        "empty.txt": "",
        "package.json": '{"name": "x"}',
        "photo.png": b"\x89PNG\r\n\x1a\n\0\0",
        ".git/config": "hidden",
        "run/.job": "{}",
    }
    spec = bare_spec("gpt_pretrain", write_folder("texts", files), NO_SPLIT)
    Path("outside.txt").write_text("Not in the folder")
    Path("texts/b/loop").symlink_to("../..")
    assert texts_of(spec, "train") == [[text + EOS for text in ("One\n\ntwo", "# Three", "Four é", "Five", "Six")]]
    warnings = spec.load_split("train").warnings
    named = sorted(warning.rpartition(": texts/")[2].removesuffix(".") for warning in warnings)
    assert named == [".git", "b/loop", "package.json", "photo.png", "run"]


@pytest.mark.parametrize("name", [".", "'**/*'"])
def test_the_working_directory_is_read_without_its_runs_and_its_cache(name):
    files = {"a.txt": "One", "~$b [1].txt": "Two", "runs/1/.scored": "{}", "runs/1/config.yaml": "name: x"}
    write_folder(".", files)
    stored_records(["Cached"], "train", CorpusData(index_mapping_dir="cache"))
    spec = bare_spec("gpt_pretrain", f"model.data.data_prefix={name}", "model.data.index_mapping_dir=cache", NO_SPLIT)
    assert texts_of(spec, "train") == [["One" + EOS, "Two" + EOS]]


def test_an_encoding_applies_only_to_the_files_that_are_not_unicode():
    files = {f"{codec}.txt": "Café".encode(codec) for codec in ("latin-1", "utf-8", "utf-8-sig", "utf-16")}
    folder = write_folder("texts", files | {"records.jsonl": '{"text": "Café"}'})
    spec = bare_spec("gpt_pretrain", folder, "model.data.encoding=latin-1", NO_SPLIT)
    assert texts_of(spec, "train") == [["Café" + EOS] * 5]


@pytest.mark.parametrize(("recipe", "flag"), [("gpt_pretrain", "--append-eod"), ("bert_pretrain", "--split-sentences")])
def test_records_give_the_samples_of_isotron_preprocess(recipe, flag):
    write_jsonl("a.jsonl", [{"body": text} for text in STORIES])
    options = ["--tokenizer-library", "byte-level", "--json-keys", "body", "--output-prefix", "c", flag]
    main(["preprocess", "--input", "a.jsonl", *options])
    (prefix,) = (path.stem for path in Path().glob("*.idx"))
    split = "model.data.splits_string='8,1,1'"
    direct = bare_spec(recipe, "model.data.train_ds.file_names=[a.jsonl]", "model.data.text_key=body", split)
    prepared = bare_spec(recipe, f"model.data.data_prefix={prefix}", split)
    for split in ("train", "validation", "test"):
        (ours,), (theirs,) = (spec.load_split(split).datasets for spec in (direct, prepared))
        assert len(ours) == len(theirs)
        for index in range(len(ours)):
            np.testing.assert_array_equal(ours.sample(index, 0).tokens, theirs.sample(index, 0).tokens)


def test_documents_are_held_out_by_content_and_copies_stay_together():
    write_jsonl("copies.jsonl", [{"text": text} for text in STORIES[::-1]])
    alone = bare_spec("gpt_pretrain", stories(), "model.data.validation_fraction=0.1")
    (trained,), (held_out,) = texts_of(alone, "train"), texts_of(alone, "validation")
    assert len(held_out) == 4
    assert sorted(trained + held_out) == sorted(text + EOS for text in STORIES)

    blend = ["model.data.data_prefix=[1,'texts/*.txt',3,copies.jsonl]", "model.data.validation_fraction=0.1"]
    both = bare_spec("gpt_pretrain", *blend, "model.seed=5")
    assert texts_of(both, "validation") == [held_out, held_out[::-1]]
    assert both.load_split("train").weights == [1, 3]


def test_a_long_file_gives_its_end_for_validation(monkeypatch):
    monkeypatch.setattr(documents, "_BLOCK_CHARACTERS", 300)
    spec = bare_spec(
        "gpt_pretrain", write_folder("texts", {"book.txt": BOOK, "c.txt": STORIES[0], "d.txt": STORIES[1]})
    )
    ((trained, _, _),), ((held_out,),) = texts_of(spec, "train"), texts_of(spec, "validation")
    assert trained.removesuffix(EOS) + held_out == BOOK.rstrip() + EOS
    assert held_out.startswith("This is line 191 ")
    assert not spec.load_split("test").datasets


def test_blocks_are_tokenized_as_the_whole_text_is(monkeypatch):
    monkeypatch.setattr(documents, "_BLOCK_CHARACTERS", 37)
    Path("a.txt").write_text(text := "\n\n".join(STORIES))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([text, "\n\n"] * 2, 400, show_progress=False)
    (blocks,) = map(list, documents.documents_of(open_records("a.txt", ""), CorpusData()))
    assert len(blocks) > 20
    assert [token for block in blocks for token in tokenizer.encode(block).ids] == tokenizer.encode(text).ids


@pytest.mark.parametrize("recipe", ["gpt_pretrain", "bert_pretrain", "t5_pretrain"])
def test_small_corpora_load_with_the_defaults(recipe):
    spec = bare_spec(recipe, write_folder("three", {"a.txt": BOOK, "b.txt": STORIES[0], "c.txt": BOOK.upper()}))
    assert all(len(spec.load_split(split).datasets[0]) for split in ("train", "validation"))
    spec = bare_spec(recipe, f"model.data.data_prefix={stored_records(STORIES[:1], 'train', CorpusData())}")
    assert len(spec.load_split("train").datasets[0])
    assert "too small" in spec.load_split("validation").warnings[0]


@pytest.mark.parametrize(("unit", "expected"), [("paragraph", ["A\nB", "C"]), ("line", ["A", "B", "C"])])
def test_a_document_can_be_a_paragraph_or_a_line(unit, expected):
    write_folder("texts", {"a.txt": "A\nB\n\nC\n", "b.txt": "Other"})
    names = ["model.data.train_ds.file_names=[texts/a.txt]", "model.data.validation_ds.file_names=[texts/b.txt]"]
    spec = bare_spec("gpt_pretrain", *names, f"model.data.document_unit={unit}")
    assert texts_of(spec, "train") == [[text + EOS for text in expected]]
    assert texts_of(spec, "validation") == [["Other" + EOS]]


def test_text_is_tokenized_once_and_known_by_its_content(monkeypatch):
    cache = "model.data.index_mapping_dir=cache"
    first = identity_of(stories(), cache)
    shutil.move("texts", "moved")
    with monkeypatch.context() as patch:
        patch.delattr(text_corpus, "documents_of")
        assert identity_of("model.data.data_prefix=moved", cache) == first
    (tokens,) = Path("cache").glob("*.bin")
    tokens.write_bytes(tokens.read_bytes()[::-1])
    assert identity_of("model.data.data_prefix=moved", cache) == first
    Path("moved/03.txt").write_text(STORIES[3].replace("ferry", "barge"))
    assert identity_of("model.data.data_prefix=moved", cache) != first


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({"a.txt": "Text"}, "txts", r"txts does not exist.*Did you mean texts\?"),
        ({"a.txt": b"Fine\ncaf\xe9"}, "texts", r"a\.txt:2: it is not UTF-8.*model\.data\.encoding"),
        ({"a.jsonl": '{"body": "Two words"}'}, "texts", r"(?s)a\.jsonl:1: no field 'text'.*text_key=body"),
        ({"a.pdf": "%PDF-1.7"}, "texts", r"(?s)no text in texts.*a\.pdf"),
        ({"a.pdf": "%PDF-1.7"}, "texts/a.pdf", r"a\.pdf is not text"),
        ({"a.txt": " \n"}, "texts", "no text in texts"),
    ],
)
def test_unusable_text_is_explained(files, name, message):
    write_folder("texts", files)
    with pytest.raises(IsotronError, match=message):
        bare_spec("gpt_pretrain", f"model.data.data_prefix={name}").load_split("train")
