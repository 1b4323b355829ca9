"""A rank builds only its own samples, and knows the others by their counts."""

from contextlib import ExitStack
from functools import partial, partialmethod
from itertools import product
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback

from isotron.configs.job import RECIPES
from isotron.data import builtin
from isotron.data.batching.global_batch import GlobalBatch, LazySample, LazySamples, SwappedCompletion, lazy_sample
from isotron.data.batching.loaders import blend_at
from isotron.data.batching.splitter import Splitter
from isotron.data.corpus.corruption import SentencePairDataset, SpanCorruptionDataset
from isotron.data.corpus.indexed import write_corpus
from isotron.data.corpus.windows import WindowDataset
from isotron.data.records.dataset import RecordDataset
from isotron.data.samples import NO_LABEL, Dataset, Sample, main_term, mask_of, run_lengths
from isotron.engine.flops import training_flops
from isotron.training.callbacks.sample_losses import SampleLosses
from tests.support.ranks import run_cases
from tests.support.runs import UNEVEN_ROWS, bare_model, on_rows, train, write_jsonl

RESETS = ["model.data.eod_mask_loss=true", "model.data.reset_attention_mask=true"]
JOBS = {recipe: [recipe] for recipe in RECIPES} | {"gpt_pretrain with resets": ["gpt_pretrain", *RESETS]}


def count_builds(patch_attribute):
    """A list that gets the origin of every sample that any set builds."""
    built = []

    def recorded(self, index, epoch, *, build):
        sample = build(self, index, epoch)
        built.append(sample.origin)
        return sample

    for kind in (RecordDataset, WindowDataset, SentencePairDataset, SpanCorruptionDataset):
        patch_attribute(kind, "sample", partialmethod(recorded, build=kind.sample))
    return built


def assert_counts_hold(lazy: LazySample):
    counts, origin, mask, fields = lazy.counts, lazy.origin, lazy.mask, lazy.fields
    sample = lazy.sample
    assert (counts.positions, counts.num_tokens) == (len(sample.tokens), sample.num_tokens)
    assert list(counts.supervised.items()) == [(term, sample.supervised(term)) for term in sample.labels]
    assert (origin, counts.images, fields) == (sample.origin, len(sample.images), sample.fields)
    assert counts.sequence_index.tolist() == sample.sequence_index.tolist()
    assert mask.tolist() == (main_term(sample.labels) != NO_LABEL).tolist()


@pytest.mark.parametrize("job", JOBS)
def test_each_of_eight_ranks_builds_only_its_share(job, monkeypatch):
    monkeypatch.setattr(builtin, "_RECORDS", {"train": 32, "validation": 20})
    built = count_builds(monkeypatch.setattr)
    model = bare_model(*JOBS[job], "model.global_batch_size=16")
    data = model._runtime.data
    loaders = [data.training, data.evaluation("validation")]
    assert not built
    for loader, budget in product(loaders, [None, 300]):
        everyones = []
        for rank in range(8):
            built.clear()
            batch = loader.observed(loader.batch(0))
            splitter = Splitter(micro_batch_size=2, micro_batch_tokens=budget, packed=True, data_rank=rank, data_size=8)
            own = [index for each in splitter.split(batch) for index in each.samples.tolist()]
            assert training_flops(batch, model._spec.architecture, model._spec.config) > 0
            if not isinstance(batch.datasets[0], SentencePairDataset):  # Only building tells BERT's mask.
                batch.unscored(torch.device("cpu"))
            assert built == [batch.origins[index] for index in own]
            assert len(own) <= 4
            everyones += own
        assert sorted(everyones) == list(range(len(batch.samples)))
        for lazy in batch.lazy:
            assert_counts_hold(lazy)


def builds_in_a_run(recipe, folder):
    with ExitStack() as stack:
        stack.enter_context(patch.dict(builtin._RECORDS, train=8))
        built = count_builds(lambda *arguments: stack.enter_context(patch.object(*arguments)))
        model = bare_model(
            recipe,
            *("trainer.devices=2", "model.num_layers=1", "model.global_batch_size=8", "trainer.limit_val_batches=1"),
            callbacks=[SampleLosses(lambda: Path(folder))],
        )
        model.trainer.validate(model, verbose=False)
    return len(built)


def test_real_ranks_build_their_half_through_a_first_pass_and_the_samples_losses(tmp_path):
    recipes = ("gpt_sft", "gpt_dpo", "gpt_kto")
    results = run_cases(2, {recipe: partial(builds_in_a_run, recipe, tmp_path / recipe) for recipe in recipes})
    assert results["gpt_sft"] == results["gpt_dpo"] == [4, 4]
    assert results["gpt_kto"] == [6, 6]  # Two of a rank's samples borrow a completion from the other rank.
    assert len((tmp_path / "gpt_kto" / "sample_losses.jsonl").read_text().splitlines()) == 8


def awkward_corpus():
    """Words of all lengths, special tokens among and in place of them, and empty documents."""
    rng = np.random.RandomState(0)
    alphabets = [b"ab   ..", b"abcdefgh ", b"a", b". ", [257], [*b"abc .", 257]]
    with write_corpus("corpus", 258) as writer:
        for _ in range(150):
            alphabet = list(alphabets[rng.randint(len(alphabets))])
            longest = rng.choice([1, 4, 40, 40])
            writer.add([rng.choice(alphabet, rng.randint(longest)).tolist() for _ in range(rng.randint(1, 5))])
    return ["model.data.data_prefix={train:corpus}", "model.data.seq_length=24"]


@pytest.mark.parametrize(
    "job",
    [
        ["gpt_pretrain"],
        ["gpt_pretrain", RESETS[0]],
        ["gpt_pretrain", RESETS[1]],
        ["gpt_pretrain", *RESETS, "model.data.seq_length=1"],
        ["bert_pretrain"],
        ["bert_pretrain", "model.data.masked_lm_prob=0.5"],
        ["bert_pretrain", "model.bert_binary_head=false", "model.data.whole_word_masking=false"],
        ["t5_pretrain"],
        ["t5_pretrain", "model.data.respect_document_boundaries=true", "model.data.masked_lm_prob=0.6"],
        ["t5_pretrain", "model.data.seq_length_dec=6"],
    ],
    ids=" ".join,
)
def test_a_corpus_counts_what_it_would_build(job):
    (dataset,) = bare_model(job[0], *awkward_corpus(), *job[1:])._spec.load_split("train").datasets
    for index, epoch in product(range(len(dataset))[-400:], [None, 1]):
        assert_counts_hold(lazy_sample(dataset, index, epoch))


@pytest.mark.parametrize("max_length", [None, 30, 5])
def test_exchanged_completions_are_counted_from_the_masks(max_length):
    loader = bare_model("gpt_sft", *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS)))._runtime.data.training
    samples = loader.batch(0).lazy
    for own, donor in product(samples, samples):
        assert_counts_hold(SwappedCompletion(own, donor, max_length))


def test_a_set_that_cannot_count_is_built_instead():
    class Plain(Dataset):
        def __len__(self):
            return 3

        def sample(self, index, epoch):
            return Sample(
                origin=str(index), tokens=np.arange(4), labels={"x": np.repeat([NO_LABEL, 1], [4 - index, index])}
            )

        def fingerprint(self):
            return ""

    batch = GlobalBatch.weighted(LazySamples([lazy_sample(Plain(), index, 0) for index in range(3)]), "per_sample", 1)
    assert batch.terms["x"].token_weight.tolist() == [0, 0.5, 0.25]


def test_a_callback_reads_the_samples_like_a_list():
    seen = []

    class Reader(Callback):
        def on_train_batch_start(self, trainer, model, batch, index):
            seen.append(batch.samples)

    rows = on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS))
    train("gpt_sft", "run", *rows, "trainer.max_steps=1", "model.num_layers=1", callbacks=[Reader()])
    (samples,) = seen
    assert [sample.origin for sample in samples] == [f"rows.jsonl:{line}" for line in range(1, 8)]
    assert [sample.origin for sample in samples[1:3]] == ["rows.jsonl:2", "rows.jsonl:3"]
    assert samples[-1] is samples[6] is next(reversed(samples))
    with pytest.raises(IndexError):
        samples[7]


@given(st.lists(st.booleans()))
def test_a_mask_survives_its_run_lengths(mask):
    assert mask_of(run_lengths(np.array(mask, bool))).tolist() == mask


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6))
def test_a_blend_gives_a_batch_what_it_gives_each_position(weights):
    shares = np.array(weights) / sum(weights)
    together = zip(*blend_at(np.arange(60), shares), strict=True)
    assert list(together) == [tuple(np.ravel(blend_at(np.array([each]), shares))) for each in range(60)]
