"""Validation that also keeps a head's outputs, for metrics that are no mean over samples."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.engine.loss_accumulator import LossAccumulator, TermTotals
from isotron.engine.step import Engine
from isotron.losses import Objective
from isotron.nn.output_layer import Scores
from isotron.parallel.groups import all_gather_objects


def evaluate_with_outputs(
    engine: Engine, batch: GlobalBatch, objective: Objective, fields: Mapping[str, Tensor]
) -> dict[str, TermTotals]:
    """Every rank gets each sample's rows of `Scores.outputs`, in the batch's order."""
    (term,) = batch.terms
    accumulator = LossAccumulator(batch, objective, fields, engine.groups, engine.device)
    own: list[tuple[Tensor, Tensor]] = []

    def add(micro_batch: MicroBatch, scores: Mapping[str, Scores]) -> Tensor:
        outputs = scores[term].outputs
        assert outputs is not None
        if engine.groups.tensor.rank() == 0:
            own.append((micro_batch.batch_positions.flatten()[micro_batch.targets[term].whole_index], outputs))
        return accumulator.add(micro_batch, scores)

    engine.forward_only(batch, add)
    totals = accumulator.totals(accumulator.reduce().tolist())[term]
    on_host = [(positions.cpu().numpy(), outputs.cpu().numpy()) for positions, outputs in own]
    parts = [part for of_rank in all_gather_objects(on_host, engine.groups.host) for part in of_rank]
    positions, outputs = (np.concatenate(column) for column in zip(*parts, strict=True))
    by_sample = torch.from_numpy(outputs[positions.argsort()]).split(batch.terms[term].supervised.tolist())
    return {term: replace(totals, outputs=[rows for rows in by_sample if len(rows)])}
