"""Work that the loss does not need is left out: the last layer's unsupervised queries, and masks over a prefix."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback
from torch.nn import functional

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.splitter import Splitter
from isotron.data.samples import next_token_sample
from isotron.nn.attention.blocks import Blocks
from isotron.nn.attention.masks import causal_mask
from isotron.nn.attention.packed_cpu import attention_in_pieces
from isotron.nn.last_layer import _narrowed
from isotron.training.callbacks.probe import GradientProbe
from tests.support import reference
from tests.support.recipes import RECIPE_TASKS
from tests.support.runs import UNEVEN_ROWS, bare_model, on_rows, write_jsonl

SEQUENCES = st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=2, max_size=9)


@given(st.lists(SEQUENCES, min_size=1, max_size=7), st.sampled_from([(0, 1), (0, 2), (1, 2)]), st.booleans())
def test_attention_in_pieces_equals_each_sample_alone(sequences, context, is_narrowed):
    """The vocabulary has two tokens, so the samples branch off each other at many places."""
    samples = [next_token_sample("", *map(np.array, zip(*each, strict=True))) for each in sequences]
    splitter = Splitter(packed=True, context_rank=context[0], context_size=context[1])
    batch = splitter.collate(GlobalBatch.weighted(samples, "per_sample", 1), range(len(samples)), shares_prefixes=True)
    whole = Splitter(packed=True).collate(GlobalBatch(samples, {}), range(len(samples)), shares_prefixes=True)
    rows = batch.rows
    table, columns = causal_mask(rows), rows.columns
    if is_narrowed and len(batch.supervised_columns):
        kept, lines = _narrowed(table.numpy(), batch.supervised_columns.numpy(), is_causal=True)
        assert set(batch.supervised_columns.tolist()) <= set(kept.tolist())
        table, columns = torch.from_numpy(lines), columns[kept]

    length = rows.segments.shape[1]
    sees = torch.eye(length, dtype=torch.bool)
    for path in whole.own_columns[0].split([len(sample.tokens) for sample in samples]):
        sees[path[:, None], path] |= torch.ones(len(path), len(path), dtype=torch.bool).tril()
    generator = torch.Generator().manual_seed(0)
    sizes = (len(columns), 4), (length, 2), (length, 2)
    inputs = [torch.randn(1, *size, 8, generator=generator, dtype=torch.float64).requires_grad_() for size in sizes]
    blocks = Blocks.of(table, length, True, None, torch.device("cpu"))
    heads_first = (each.transpose(1, 2) for each in inputs)
    exact = functional.scaled_dot_product_attention(*heads_first, sees[columns], scale=0.7, enable_gqa=True)
    is_real = (rows.segments[0, columns] >= 0)[:, None, None]
    outputs = attention_in_pieces(*inputs, blocks, 0.7) * is_real, exact.transpose(1, 2) * is_real
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), inputs) for each in outputs))


def step_and_rows_by_layer(recipe, *overrides):
    """The step, and how many positions each layer's MLP saw in it."""
    rows = {}

    class Counter(Callback):
        def on_train_start(self, trainer, model):
            for name, module in model.named_modules():
                if name.endswith(".mlp"):
                    module.register_forward_pre_hook(lambda mlp, inputs: rows.update({mlp: len(inputs[0])}))

    probe = GradientProbe()
    job = ["trainer.max_steps=1", "trainer.limit_val_batches=0", "model.micro_batch_size=64"]
    model = bare_model(recipe, *overrides, *job, callbacks=[Counter(), probe])
    model.trainer.fit(model)
    return probe.steps[0], list(rows.values()), model._runtime.data.training.batch(0)


@pytest.mark.parametrize("recompute", ["null", "selective", "full"])
def test_a_gpts_last_layer_runs_at_the_answers_alone(llama, recompute):
    job = [f"model.restore_from_path={llama}", *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS))]
    job += ["model.data.share_prefixes=false", f"model.activations_checkpoint_granularity={recompute}"]
    step, rows, batch = step_and_rows_by_layer("gpt_sft", *job)
    assert rows == [batch.num_tokens] * 3 + [sum(each.num_targets for each in batch.counts)]
    reference.expected_step(llama, UNEVEN_ROWS).check(step)


@pytest.mark.parametrize("recipe", ["bert_classify", "bert_pretrain"])
def test_a_berts_last_layer_runs_at_the_labels_alone(tmp_path, recipe):
    task = RECIPE_TASKS[recipe](tmp_path)
    step, rows, batch = step_and_rows_by_layer(recipe, *task.overrides)
    assert (rows[0], rows[-1]) == (batch.num_tokens, sum(sum(each.supervised.values()) for each in batch.counts))
    task.expected_step().check(step)
