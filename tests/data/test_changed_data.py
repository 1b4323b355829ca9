"""Damage to the token cache, and changes to pictures and corpora, never go unnoticed. Ranks share the checks."""

import hashlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from isotron import IsotronError, hashing
from isotron.data.corpus.indexed import write_corpus
from isotron.data.records import cache
from isotron.data.records.dataset import RecordDataset, encode_file
from isotron.data.vision import images
from isotron.data.vision.images import ImageFolder
from tests.support.damage import flip_bit
from tests.support.runs import bare_model, train, write_jsonl

CACHE = "model.data.index_mapping_dir=cache"
JUDGED = [{"prompt": f"Question {i}?", "completion": " Yes." * i, "label": i % 2 == 0} for i in range(1, 4)]


@pytest.fixture
def read_rows():
    """A function that opens a file of records through the cache, and gives all that a run could learn from it."""
    spec = bare_model("gpt_kto", f"model.data.train_ds.file_names={write_jsonl('rows.jsonl', JUDGED)}", CACHE)._spec
    formatter = spec.load_split("train").datasets[0].formatter

    def read():
        dataset = RecordDataset(
            encode_file("rows.jsonl", "", formatter, formatter.context), formatter, formatter.context
        )
        seen = [dataset.fingerprint(), list(dataset.scan_report.truncated), list(dataset.scan_report.notes)]
        for index in range(len(dataset)):
            seen += [dataset.fields(index), dataset.counts(index, 0)]
            sample = dataset.sample(index, 0)
            seen += [sample.origin, sample.tokens.tolist(), sample.labels["lm"].tolist(), sample.fields]
        return seen

    return read


def digests(spec):
    return {what: digest() for what, digest in spec.load_split("train").contents.items()}


def the_entry():
    (entry,) = Path("cache").glob("*.arrow")
    return entry


def test_a_flipped_bit_in_the_cache_has_it_built_again(read_rows, caplog):
    expected = read_rows()
    whole = the_entry().read_bytes()
    assert not caplog.text
    for position in range(0, len(whole), 97):
        flip_bit(the_entry(), position, bit=position % 8)
        assert read_rows() == expected
        assert the_entry().read_bytes() == whole
    assert "The token cache of rows.jsonl was damaged" in caplog.text
    assert sorted(path.suffix for path in Path("cache").iterdir()) == [".arrow", ".lock"]


def test_decay_that_the_file_system_does_not_record_is_never_trained_on(read_rows, monkeypatch):
    expected = read_rows()
    whole = the_entry().read_bytes()
    remembered = hashlib.sha256(whole).hexdigest()
    monkeypatch.setattr(
        cache, "file_digest", lambda path: remembered if path.suffix == ".arrow" else hashing.file_digest(path)
    )
    stops = []
    for position in range(0, len(whole), 7):
        the_entry().write_bytes(whole)
        flip_bit(the_entry(), position, bit=position % 8)
        try:
            seen = read_rows()
        except IsotronError as error:
            stops.append(str(error))
            seen = read_rows()
        assert seen == expected, position
    assert stops
    assert all("was damaged at rows.jsonl:" in message for message in stops)


def test_a_data_file_and_its_cache_are_each_hashed_once(monkeypatch):
    rows = write_jsonl("rows.jsonl", [{"input": f"{i} " * 200, "output": "a"} for i in range(150)])
    hashed = []
    file_digest = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: hashed.append(file.name) or file_digest(file, kind))
    spec = bare_model("gpt_sft", f"model.data.train_ds.file_names={rows}", CACHE)._spec
    for _ in range(8):
        spec.load_split("train")
    # The entry is hashed as it is written, and by the first to find it.
    assert [Path(name).suffix for name in hashed] == [".jsonl", ".partial", ".arrow"]


@pytest.fixture
def pictures():
    turns = [{"from": "human", "value": "<image>What?"}, {"from": "gpt", "value": "A"}]
    for name in ("a.bmp", "b.bmp"):
        Image.new("RGB", (20, 20), "red").save(name)
    write_jsonl("chats.jsonl", [{"image": name, "conversations": turns} for name in ("a.bmp", "b.bmp")])
    return ["model.data.data_path=chats.jsonl", "model.data.validation_fraction=0", CACHE]


def test_a_changed_picture_stops_a_resume_and_a_rewritten_one_does_not(pictures):
    train("neva_sft", "run", *pictures, "trainer.max_steps=1")
    flip_bit(Path("b.bmp"), 200)
    with pytest.raises(IsotronError, match=r"model.data \(the content of its images\) was"):
        train("neva_sft", "run", *pictures, "trainer.max_steps=2")
    flip_bit(Path("b.bmp"), 200)
    assert train("neva_sft", "run", *pictures, "trainer.max_steps=2").global_step == 2


def test_a_picture_that_breaks_after_its_check_is_named(pictures):
    spec = bare_model("neva_sft", *pictures)._spec
    spec.load_split("train")
    flip_bit(Path("b.bmp"), 0)
    with pytest.raises(IsotronError, match=r"chats.jsonl:2: .*b.bmp cannot be read"):
        spec.load_split("train")


def test_a_damaged_record_of_the_pictures_is_not_believed(pictures):
    spec = bare_model("neva_sft", *pictures)._spec
    expected = digests(spec)
    (entry,) = Path("cache").glob("*.pictures")
    for position in range(0, 170, 9):
        flip_bit(entry, position, bit=position % 8)
        assert digests(spec) == expected


def test_ranks_that_start_together_look_at_the_pictures_once(pictures, monkeypatch):
    spec = bare_model("neva_sft", *pictures)._spec
    _ = spec.data_context
    together = threading.Barrier(4, timeout=120)
    looks = []
    decoded = []
    locked, versions, checked_digest = images.locked, images._versions, ImageFolder.checked_digest
    monkeypatch.setattr(images, "locked", lambda entry: (together.wait(), locked(entry))[1])
    monkeypatch.setattr(images, "_versions", lambda *args: looks.append(1) or versions(*args))
    monkeypatch.setattr(ImageFolder, "checked_digest", lambda *args: decoded.append(args[1]) or checked_digest(*args))
    for start in (1, 2):
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(lambda _: digests(spec), range(4))
        assert others == [first] * 3
        assert (len(looks), sorted(decoded)) == (start, ["a.bmp", "b.bmp"])


def test_one_changed_token_of_a_large_corpus_stops_a_resume():
    with write_corpus("corpus", 258) as writer:
        for document in np.random.RandomState(0).randint(0, 256, (300, 8000)):
            writer.add([document.tolist()])

    def data():
        return bare_model("gpt_pretrain", "model.data.data_prefix=corpus")._runtime.data

    stored = json.loads(json.dumps(data().identity))
    data().require_same_run(stored, "here")
    flip_bit(Path("corpus.bin"), 2 * 5000)  # Between two of the fingerprint's excerpts.
    with pytest.raises(IsotronError, match=r"model.data \(the content of its .bin files\) was"):
        data().require_same_run(stored, "here")
    without_digest = {key: value for key, value in stored.items() if "data_prefix" not in key}
    data().require_same_run(without_digest, "here")  # Isotron 0.1 stored none for a large corpus.
    flip_bit(Path("corpus.bin"), 0)  # In an excerpt, so both digests change.
    with pytest.raises(IsotronError) as refusal:
        data().require_same_run(stored, "here")
    assert str(refusal.value).count("was changed") == 1


@pytest.mark.parametrize("is_writable", [True, False])
def test_a_corpus_is_hashed_once_and_only_to_be_trained_on(monkeypatch, is_writable):
    with write_corpus("corpus", 258) as writer:
        for document in np.random.RandomState(0).randint(0, 256, (100, 1000)):
            writer.add([document.tolist()])
    if not is_writable:
        Path(".corpus.bin.sha256").mkdir()  # File modes would not stop root.
    hashed = []
    file_digest = hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: hashed.append(file.name) or file_digest(file, kind))
    identities = []
    for machine in range(2):
        if is_writable:
            monkeypatch.setenv("XDG_CACHE_HOME", str(Path(f"cache-{machine}").absolute()))
        data = bare_model("gpt_pretrain", "model.data.data_prefix=corpus")._runtime.data
        data.prepare("fit")
        assert hashed == ["corpus.bin"] * machine
        identities.append(data.identity)
    assert hashed == ["corpus.bin"]
    assert identities[0] == identities[1]
