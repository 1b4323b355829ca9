import struct
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from isotron import IsotronError
from isotron.commands.main import main
from isotron.data.batching.loaders import blend_at
from isotron.data.corpus.indexed import IndexedCorpus, write_corpus
from isotron.data.text.tokenizer import byte_tokenizer
from tests.support import reference
from tests.support.runs import bare_model, take_steps, train, validate, write_jsonl

EOD = 257
DOCUMENTS = [[1, 2, 3, EOD], [4, 5, EOD], [6, 7, 8, 9, 10, 11, 12, EOD], [13, EOD]]
PREPROCESS = ["preprocess", "--tokenizer-library", "byte-level", "--input"]
NO_DROPOUT = ["model.hidden_dropout=0", "model.attention_dropout=0"]


def corpus(prefix, documents):
    with write_corpus(prefix, 258) as writer:
        for document in documents:
            writer.add([document])
    return prefix


def data_module(*overrides):
    return bare_model("gpt_pretrain", "model.data.seq_length=6", *overrides)._runtime.data


def windows(*overrides, documents=DOCUMENTS):
    loader = data_module(f"model.data.data_prefix={{validation:{corpus('c', documents)}}}", *overrides).evaluation(
        "validation"
    )
    return [sample for batch in loader for sample in batch.samples]


def test_a_corpus_keeps_no_tokens_in_memory_after_it_is_fingerprinted():
    loaded = IndexedCorpus(corpus("c", [[1] * 100_000]), "")
    tracemalloc.start()
    try:
        loaded.fingerprint()
        kept, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < loaded.num_tokens < peak


def test_windows_predict_every_token_once_including_the_partial_last():
    samples = windows()
    assert [sample.tokens.tolist() for sample in samples] == [
        [1, 2, 3, EOD, 4, 5],
        [EOD, 6, 7, 8, 9, 10],
        [11, 12, EOD, 13],
    ]
    assert (
        np.concatenate([sample.labels["lm"] for sample in samples]).tolist() == np.concatenate(DOCUMENTS)[1:].tolist()
    )


@pytest.mark.parametrize("documents", [DOCUMENTS, [np.concatenate(DOCUMENTS)]], ids=["indexed apart", "joined"])
def test_document_boundaries(documents):
    options = [f"model.data.{key}=true" for key in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")]
    first, second, _ = windows(*options, documents=documents)
    assert first.labels["lm"].tolist() == [2, 3, EOD, -100, 5, EOD]
    assert (first.positions.tolist(), first.segments.tolist()) == ([0, 1, 2, 3, 0, 1], [0, 0, 0, 0, 1, 1])
    assert (second.positions.tolist(), second.segments.tolist()) == ([0, 0, 1, 2, 3, 4], [0, 1, 1, 1, 1, 1])


@pytest.mark.parametrize("packed", ["true", "false"])
def test_with_all_resets_a_window_trains_like_its_documents_alone(tmp_path, packed):
    folder = reference.save_tiny_model("gpt2", tmp_path / "gpt2")
    (step,) = take_steps(
        "gpt_pretrain",
        f"model.restore_from_path={folder}",
        f"model.data.data_prefix={{train:{corpus('c', DOCUMENTS)}}}",
        f"model.data.packed_sequence={packed}",
        *(f"model.data.{key}=true" for key in ("eod_mask_loss", "reset_position_ids", "reset_attention_mask")),
        *NO_DROPOUT,
    )
    model = reference.load(folder)
    documents = [torch.tensor(document) for document in DOCUMENTS]
    losses = [
        torch.nn.functional.cross_entropy(model(d[None]).logits[0, :-1], d[1:], reduction="none") for d in documents
    ]
    reference.Expected.of(torch.cat(losses).mean(), model, folder).check(step)


def test_splits_share_out_the_documents():
    data = data_module(
        f"model.data.data_prefix={corpus('c', [[n] * 3 for n in range(10)])}", "model.data.splits_string='7,2,1'"
    )
    batches = {
        "train": [data.training.batch(0)],
        "validation": data.evaluation("validation"),
        "test": data.evaluation("test"),
    }
    seen = {split: {t for batch in batches[split] for s in batch.samples for t in s.tokens} for split in batches}
    assert seen == {"train": set(range(7)), "validation": {7, 8}, "test": {9}}


def test_a_blend_follows_its_weights_whatever_the_sizes():
    corpus("small", [[1] * 20])
    corpus("large", [[2] * 2000])
    loader = data_module("model.data.data_prefix={train:[3,small,1,large]}").training
    drawn = Counter(int(sample.tokens[0]) for step in range(10) for sample in loader.batch(step).samples)
    assert drawn == {1: 60, 2: 20}


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=6))
def test_a_blend_draws_each_source_in_turn_and_never_strays(weights):
    shares, drawn = np.array(weights) / sum(weights), np.zeros(len(weights))
    for position, (source, earlier) in enumerate(zip(*blend_at(np.arange(80), shares), strict=True)):
        assert earlier == drawn[source]
        drawn[source] += 1
        assert np.abs(drawn - (position + 1) * shares).max() <= len(weights) / 2


def test_documents_are_shuffled_anew_each_epoch_unless_told_not_to():
    def epochs(*overrides):
        prefix = corpus("c", [[n] for n in range(7)])
        loader = data_module(f"model.data.data_prefix={{train:{prefix}}}", *overrides).training
        return [loader.batch(epoch).samples[0].tokens.tolist() for epoch in range(2)]

    first, second = epochs()
    assert first != second
    assert epochs("trainer.max_steps=1000") == [first, second]
    assert epochs("model.data.shuffle_documents=false") == [[0, 1, 2, 3, 4, 5]] * 2


def test_masked_windows_are_counted_as_the_run_goes(caplog):
    corpus("c", [[1, 2, 3, 4, 5, EOD], *[[EOD]] * 19])
    settings = ["model.data.eod_mask_loss=true", "model.data.shuffle_documents=false", "model.encoder_seq_length=6"]
    settings += ["model.data.data_prefix={train:c}", "model.global_batch_size=1"]
    train("gpt_pretrain", "run", *settings)
    reports = [record.message for record in caplog.records if "all-zero" in record.message]
    assert [report.split(" have ")[0] for report in reports] == ["c: so far 1 samples", "c: so far 3 samples"]
    with pytest.raises(IsotronError, match="c window"):
        train("gpt_pretrain", "strict", "model.data.on_empty_mask=error", *settings)
    corpus("c", [[EOD]] * 19)
    with pytest.raises(IsotronError, match=r"Every sample .*eod_mask_loss"):
        train("gpt_pretrain", "hopeless", *settings)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            lambda: Path("c.bin").write_bytes(Path("c.bin").read_bytes()[:-2]),
            "has 32 bytes, but its index describes 34",
        ),
        (lambda: Path("c.idx").write_bytes(Path("c.idx").read_bytes()[:-9]), "damaged or not a Megatron index"),
        (lambda: Path("c.idx").write_text("text"), "damaged or not a Megatron index"),
        (lambda: Path("c.idx").unlink(), r"data_prefix: c\.idx does not exist"),
        (lambda: corpus("c", [[1, 2, 999]]), "token id 999, but the model's vocabulary has 258"),
        (lambda: corpus("c", [[1, 2, 3]]), "validation split's 0 make no sample"),
    ],
)
def test_unusable_corpora_are_refused_at_the_start(damage, message):
    corpus("c", DOCUMENTS)
    damage()
    with pytest.raises(IsotronError, match=message):
        data_module("model.data.data_prefix=c").prepare("fit")


def test_preprocess_writes_what_megatron_core_and_pretraining_read(capsys):
    write_jsonl("a.jsonl", [{"text": "One é"}, {"text": ""}])
    Path("b.txt").write_text("Two\nlines\n\n \nThree\n")
    main([*PREPROCESS, "a.jsonl", "b.txt", "--output-prefix", "out/c", "--append-eod"])
    assert "3 documents, leaving out 1 empty" in capsys.readouterr().out

    dataset = IndexedDataset("out/c_text_document")
    texts = [byte_tokenizer().ids_to_text(dataset[i].tolist()) for i in range(len(dataset))]
    assert texts == ["One é<|eos|>", "Two\nlines<|eos|>", "Three<|eos|>"]
    assert validate("gpt_pretrain", "model.data.data_prefix={validation:out/c_text_document}")["val_tokens"] == 22


def test_text_that_is_too_long_for_one_document_is_split_between_lines(monkeypatch, capsys):
    monkeypatch.setattr("isotron.data.corpus.documents.MAX_RECORD_CHARACTERS", 20)
    monkeypatch.setattr("isotron.data.corpus.documents._SPLIT_CHARACTERS", 8)
    lines = [f"No{number}" for number in range(9)]
    Path("a.txt").write_text("\n".join([*lines[:5], "", *lines, "", "End"]))
    main([*PREPROCESS, "a.txt", "--output-prefix", "c"])
    assert "a.txt has more than 20 characters without a blank line" in capsys.readouterr().err

    dataset = IndexedDataset("c_text_document")
    documents = [byte_tokenizer().ids_to_text(dataset[i].tolist()).split("\n") for i in range(len(dataset))]
    assert documents == [lines[:5], *(lines[start : start + 2] for start in range(0, 9, 2)), ["End"]]


def test_a_failed_preprocess_leaves_the_earlier_files():
    corpus("c_text_document", DOCUMENTS)
    Path("a.jsonl").write_text('{"text": "fine"}\n{"txt": "wrong"}\n')
    with pytest.raises(SystemExit, match=r"a\.jsonl:2: no field 'text'"):
        main([*PREPROCESS, "a.jsonl", "--output-prefix", "c"])
    assert IndexedCorpus("c_text_document", "").num_documents == 4
    assert not list(Path().glob(".*partial"))


def test_a_pair_from_megatron_cores_builder_loads_and_merged_ones_too():
    for prefix, documents in (("a", DOCUMENTS[:2]), ("b", [*DOCUMENTS[2:], [14]])):
        builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=np.int32)
        for document in documents:
            builder.add_item(torch.tensor(document))
            builder.end_document()
        builder.finalize(f"{prefix}.idx")
    merged = IndexedDatasetBuilder("merged.bin", dtype=np.int32)
    for prefix in "ab":
        merged.add_index(prefix)
    merged.finalize("merged.idx")
    loaded = IndexedCorpus("merged", "")
    assert loaded.num_documents == 5
    assert loaded.read(0, loaded.num_tokens).tolist() == [*np.concatenate(DOCUMENTS), 14]


def test_offsets_beyond_32_bits():
    with Path("c.bin").open("wb") as file:  # Sparse, so it takes no room.
        file.seek(2**32)
        file.write(np.array([7, 8], np.uint16).tobytes())
        file.truncate(3 * 2**31)
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, 3, 4)
    Path("c.idx").write_bytes(header + struct.pack("<3i7q", *[2**30] * 3, 0, 2**31, 2**32, 0, 1, 2, 3))
    loaded = IndexedCorpus("c", "")
    assert loaded.document_starts.tolist() == [0, 2**30, 2**31, 3 * 2**30]
    assert loaded.read(2**31, 2**31 + 2).tolist() == [7, 8]
