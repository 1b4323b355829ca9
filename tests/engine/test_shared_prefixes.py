"""A prefix that samples have in common is run once, and nothing else changes. test_layouts.py has the layouts."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from isotron import IsotronError
from isotron.commands.main import main
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.splitter import Splitter
from isotron.data.samples import Sample, next_token_sample
from isotron.nn.attention import blocks as block_forms
from isotron.nn.attention import core, masks
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.masks import causal_bias, causal_mask, reversed_causal_bias
from isotron.nn.attention.plain import plain_attention
from tests.support import reference
from tests.support.objectives import OBJECTIVE_TASKS
from tests.support.runs import (
    BRANCHING_ROWS,
    MANY_BRANCHES,
    bare_model,
    logged,
    on_rows,
    take_steps,
    train,
    validate,
    write_jsonl,
)

SHARED = "model.data.share_prefixes=true"
APART = "model.data.share_prefixes=false"
TEXTS = [f"{row['input']} {row['output']}".strip().encode()[:-1] for row in BRANCHING_ROWS]
# With two tokens to choose from, most sequences have something in common.
sequences = st.lists(st.lists(st.integers(1, 2), min_size=2, max_size=7), min_size=1, max_size=8)
QUICK_VERIFY = ["trainer.devices=1", "model.micro_batch_size=1", "model.num_layers=2"]


def batch_of(all_ids):
    samples = [next_token_sample("", np.array(ids), np.ones(len(ids), bool)) for ids in all_ids]
    return GlobalBatch.weighted(samples, "per_sample", 1)


def distinct_prefixes(all_tokens):
    return {tuple(tokens[: length + 1]) for tokens in all_tokens for length in range(len(tokens))}


@pytest.fixture
def rows(tmp_path):
    return on_rows(write_jsonl(tmp_path / "rows.jsonl", BRANCHING_ROWS), len(BRANCHING_ROWS))


@given(sequences, st.sampled_from([None, 2]), st.sampled_from([(0, 1), (0, 2), (1, 2)]))
def test_each_prefix_is_there_once_and_each_query_sees_its_own(all_ids, window, context):
    batch = batch_of(all_ids)
    whole = Splitter(micro_batch_size=8, packed=True).collate(batch, range(len(all_ids)), shares_prefixes=True)
    assert whole.rows.tokens.shape[1] == len(distinct_prefixes(ids[:-1] for ids in all_ids))
    assert len(whole.targets["lm"].index) == len(distinct_prefixes(all_ids)) - len({ids[0] for ids in all_ids})

    splitter = Splitter(micro_batch_size=8, packed=True, context_rank=context[0], context_size=context[1])
    own = splitter.collate(batch, range(len(all_ids)), shares_prefixes=True)
    # With equal scores, a query's output is the mean of the values that it sees. Each value is its token and position.
    length = own.rows.segments.shape[1]
    values = torch.zeros(1, length, 1, 32)
    codes = (3 * whole.rows.positions + whole.rows.tokens)[0]
    values[0, range(len(codes)), 0, codes] = 1
    blocks = Blocks.of(causal_mask(own.rows), length, True, window, torch.device("cpu"))
    seen = plain_attention(torch.zeros(1, len(own.rows.columns), 1, 32), values, values, blocks, 0.0, None)[0, :, 0]

    targets = own.targets["lm"]
    places = [(ids, position) for ids in all_ids for position in range(len(ids) - 1)]
    for place, copy in zip(targets.whole_index, targets.copies, strict=True):
        ids, position = places[place]
        expected = [3 * i + ids[i] for i in range(position + 1)][-(window or 99) :]
        assert seen[targets.index[copy]].nonzero()[:, 0].tolist() == expected
        assert targets.labels[copy] == ids[position + 1]


@given(sequences, st.integers(1, 12), st.integers(1, 3))
def test_a_token_budget_counts_a_shared_token_once(all_ids, budget, ranks):
    settings = {"micro_batch_size": 1, "micro_batch_tokens": budget, "packed": True, "share_prefixes": True}
    cuts = [Splitter(**settings, data_rank=rank, data_size=ranks).cut(batch_of(all_ids)) for rank in range(ranks)]
    micro_batches = [each for cut in cuts for each in cut.micro_batches if len(each.samples)]
    assert len({len(cut.micro_batches) for cut in cuts}) == 1
    assert sorted(index for each in micro_batches for index in each.samples.tolist()) == list(range(len(all_ids)))
    assert all(each.rows.tokens.numel() <= budget or len(each.samples) == 1 for each in micro_batches)
    assert sum(each.rows.tokens.numel() for each in micro_batches) == cuts[0].num_tokens - sum(cuts[0].shared_lengths)
    if ranks == 1 and len(distinct_prefixes(ids[:-1] for ids in all_ids)) <= budget:
        assert len(micro_batches) == 1


def test_samples_that_start_alike_are_put_together():
    batch = batch_of([[first] * 20 + [i, 0] for i in range(3) for first in (7, 8)])
    cut = Splitter(micro_batch_size=3, packed=True, share_prefixes="auto").cut(batch)
    assert [each.samples.tolist() for each in cut.micro_batches] == [[0, 2, 4], [1, 3, 5]]
    assert cut.shared_lengths == [20] * 4


def test_auto_does_not_leave_all_the_long_samples_to_one_rank():
    long_ones = [[7] * 15 + [i] * 180 for i in range(10, 18)]
    short_ones = [[8] * 8 + [i] * 2 for i in range(10, 34)]
    batch = batch_of(long_ones + short_ones)
    settings = {"micro_batch_size": 8, "packed": True, "share_prefixes": "auto", "data_size": 4}
    for rank in range(4):
        (own,) = Splitter(**settings, data_rank=rank).cut(batch).micro_batches
        assert own.rows.tokens.numel() == (15 + 2 * 179) + (8 + 6 * 1)


@pytest.mark.parametrize(("window", "keys"), [(None, 52 + 3 * 52), (5, 52 + 3 * (4 + 2))])
def test_a_branch_gathers_only_the_keys_in_its_window(window, keys):
    batch = batch_of([[1] * 50 + [i] * 3 for i in range(2, 6)])
    rows = Splitter(micro_batch_size=4, packed=True).collate(batch, range(4), shares_prefixes=True).rows
    blocks = Blocks.of(causal_mask(rows), rows.tokens.numel(), True, window, torch.device("cpu"))
    assert len(blocks.sequences.key_index) == keys


@given(st.integers(1, 6), st.integers(0, 6), st.sampled_from([None, 1, 3, 20]))
def test_the_mask_that_views_one_vector_is_the_plain_one_reversed(queries, earlier, window):
    shape = queries, queries + earlier, window, torch.device("cpu"), torch.float32
    assert torch.equal(reversed_causal_bias(*shape).flip(0), causal_bias(*shape))


@pytest.mark.parametrize(("mode", "shared"), [("auto", []), (True, [1]), (False, None)])
def test_auto_leaves_a_saving_that_would_not_pay(mode, shared):
    batch = batch_of([[1] + [2] * 30, [1] + [3] * 30])
    assert Splitter(micro_batch_size=2, packed=True, share_prefixes=mode).cut(batch).shared_lengths == shared


def test_equal_tokens_at_other_positions_are_not_shared():
    labels = {"lm": np.ones(4, int)}
    samples = [
        Sample(origin="", tokens=np.ones(4, int), labels=labels, positions=np.array([0, 1, i, 3])) for i in (0, 2)
    ]
    cut = Splitter(micro_batch_size=2, packed=True, share_prefixes=True).cut(
        GlobalBatch.weighted(samples, "per_token", 1)
    )
    assert cut.micro_batches[0].rows.positions.tolist() == [[0, 1, 2, 3, 0, 3]]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("gpt2", ["model.micro_batch_size=10"]),
        ("llama", ["model.micro_batch_tokens=60", "model.activations_checkpoint_granularity=full"]),
        ("qwen3", ["model.data.packed_sequence=false"]),
    ],
)
def test_a_step_equals_transformers(tmp_path, rows, name, split):
    folder = reference.save_tiny_model(name, tmp_path / name)
    (step,) = take_steps("gpt_sft", f"model.restore_from_path={folder}", *rows, SHARED, *split)
    reference.expected_step(folder, BRANCHING_ROWS).check(step)


@pytest.mark.parametrize("start", ["The same start.", "The same start." * 40], ids=["short", "long"])
def test_long_branches_equal_transformers(tmp_path, start):
    long_rows = [{"input": start, "output": letters * 270} for letters in ("ab", "cd")]
    folder = reference.save_tiny_model("llama", tmp_path / "llama", max_position_embeddings=2048)
    data = [*on_rows(write_jsonl(tmp_path / "long.jsonl", long_rows), 2), "model.data.train_ds.max_seq_length=2048"]
    (step,) = take_steps("gpt_sft", f"model.restore_from_path={folder}", *data, SHARED)
    reference.expected_step(folder, long_rows).check(step)


def test_many_branches_equal_transformers_and_keep_no_copies_of_their_prefix(tmp_path, monkeypatch):
    folder = reference.save_tiny_model("llama", tmp_path / "llama")
    job = [f"model.restore_from_path={folder}", "model.micro_batch_tokens=200"]
    job += on_rows(write_jsonl(tmp_path / "many.jsonl", MANY_BRANCHES), len(MANY_BRANCHES))

    def step_and_kept_bytes():
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        block_forms._cached_blocks.cache_clear()
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            (step,) = take_steps("gpt_sft", *job)
        return step, sum(tensor.untyped_storage().nbytes() for tensor in kept.values())

    expected = reference.expected_step(folder, MANY_BRANCHES)
    step, in_pieces = step_and_kept_bytes()
    expected.check(step)
    monkeypatch.setattr(core, "suits_pieces", lambda *_: False)  # As under a sliding window.
    step, in_parts = step_and_kept_bytes()
    expected.check(step)
    monkeypatch.setattr(block_forms, "MAX_GATHERED_ROWS", 1000)
    assert max(in_pieces, in_parts) < 0.8 * step_and_kept_bytes()[1]
    block_forms._cached_blocks.cache_clear()


@pytest.mark.parametrize("name", OBJECTIVE_TASKS)
def test_objectives_go_on_seeing_whole_samples(tmp_path, name):
    """The two sides of a pair share their prompt, and here each record has a twin as well."""
    task = OBJECTIVE_TASKS[name](tmp_path)
    task.rows = [row for row in task.rows for _ in range(2)]
    write_jsonl(tmp_path / "rows.jsonl", task.rows)
    task.expected_step().check(take_steps(task.recipe, *task.overrides, SHARED, "model.global_batch_size=14")[0])


def test_validation_and_score_share_whatever_the_dropout(rows):
    dropout = "model.hidden_dropout=0.5"
    assert validate("gpt_sft", *rows, dropout) == pytest.approx(validate("gpt_sft", *rows, APART), rel=1e-6)

    def scored(*overrides):
        model = bare_model("gpt_sft", *rows, *overrides)
        tokens = []
        model._runtime.engine.chunks[0].register_forward_pre_hook(
            lambda _, inputs: tokens.append(inputs[0].rows.tokens)
        )
        return model.score(BRANCHING_ROWS), sum(map(torch.numel, tokens))

    (shared, few), (apart, many) = scored(dropout), scored(APART)
    assert shared == pytest.approx(apart, rel=1e-6)
    assert few < 0.6 * many


def test_the_log_gives_the_share_saved_and_dropout_turns_it_off(tmp_path, rows):
    job = [*rows, "model.micro_batch_size=10", "trainer.max_steps=1", "trainer.limit_val_batches=0"]
    train("gpt_sft", tmp_path / "shared", *job)
    saving = 1 - len(distinct_prefixes(TEXTS)) / sum(map(len, TEXTS))
    assert logged(tmp_path / "shared", "shared_prefix_saving") == {1: pytest.approx(saving)}
    train("gpt_sft", tmp_path / "dropout", *job, "model.attention_dropout=0.1")
    assert logged(tmp_path / "dropout", "shared_prefix_saving") == {}


@pytest.mark.parametrize(
    ("recipe", "overrides", "cause"),
    [
        (
            "gpt_pretrain",
            ["model.hidden_dropout=0.1", "model.attention_dropout=0.1"],
            "model.hidden_dropout and model.attention_dropout to 0",
        ),
        ("gpt_dpo", ["model.peft={peft_scheme:lora,lora_tuning:{adapter_dropout:0.1}}"], "adapter_dropout to 0"),
        ("bert_pretrain", [], "is for GPT"),
        ("t5_sft", [], "is for GPT"),
        ("neva_sft", [], "is for GPT"),
    ],
)
def test_true_is_refused_where_it_would_change_the_result(recipe, overrides, cause):
    with pytest.raises(IsotronError, match=f"share_prefixes=true .*{cause}"):
        bare_model(recipe, SHARED, *overrides)


def test_check_data_gives_the_share_saved_or_why_there_is_none(rows, capsys):
    main(["check-data", "--config-name", "gpt_sft", *rows, "model.micro_batch_size=10"])
    total = sum(map(len, TEXTS))
    assert f"train: shared prefixes save {total - len(distinct_prefixes(TEXTS))} of {total} " in capsys.readouterr().out
    main(["check-data", "--config-name", "gpt_sft", *rows, "model.hidden_dropout=0.1"])
    assert "train: prefixes are not shared, because of model.hidden_dropout" in capsys.readouterr().out


def test_verifys_row_catches_a_branch_that_cannot_see_its_prefix(rows, capsys, monkeypatch):
    monkeypatch.setattr(masks, "_with_prefixes", lambda table, *_: table)
    with pytest.raises(SystemExit, match=r"1 of \d+ steps differ"):
        main(["verify", "--config-name", "gpt_sft", *rows, *QUICK_VERIFY])
    (row,) = (line for line in capsys.readouterr().out.splitlines() if line.endswith("DIFFERS"))
    assert row.startswith("one rank, shared prefixes")


def test_verify_skips_its_row_where_nothing_is_shared(tmp_path, capsys):
    rows = on_rows(write_jsonl(tmp_path / "unlike.jsonl", [{"input": letter, "output": "x"} for letter in "ab"]), 2)
    main(["verify", "--config-name", "gpt_sft", *rows, *QUICK_VERIFY])
    assert "Skipped one rank, shared prefixes: No micro-batch" in capsys.readouterr().out
