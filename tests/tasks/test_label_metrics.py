"""The metrics for labels and for retrieval equal their references, and many labels change no gradient."""

import numpy as np
import pytest
import torch
from torchmetrics import functional

from isotron.engine.totals import Embedded
from isotron.tasks import label_metrics, labelled_task
from isotron.tasks.embed import _ranks, retrieval_scores
from tests.support.runs import take_steps


@pytest.fixture(params=range(5))
def draw(request):
    """Draws small whole numbers, so that there are ties, and labels that never occur."""
    generator = torch.Generator().manual_seed(request.param)
    return lambda high, *shape: torch.randint(high, shape, generator=generator)


def test_one_label(draw):
    predicted, wanted = draw(9, 20), draw(7, 20)
    assert label_metrics.one_label_scores(predicted, wanted, 12) == pytest.approx(
        {
            "accuracy": float(functional.accuracy(predicted, wanted, "multiclass", num_classes=12)),
            "f1": float(functional.f1_score(predicted, wanted, "multiclass", num_classes=12, average="macro")),
        }
    )


def test_many_labels(draw):
    wanted = draw(2, 30, 11)
    chosen = wanted ^ (draw(9, 30, 11) == 0)
    rows = torch.stack([chosen - 0.5, wanted], 1).split(1)
    assert label_metrics.many_label_scores(list(map(label_metrics.label_bits, rows)), 11) == pytest.approx(
        {
            "accuracy": float(functional.exact_match(chosen, wanted, "multilabel", num_labels=11)),
            "f1": float(functional.f1_score(chosen, wanted, "multilabel", num_labels=11, average="macro")),
            "f1_micro": float(functional.f1_score(chosen, wanted, "multilabel", num_labels=11, average="micro")),
        }
    )


def test_correlations(draw):
    wanted = draw(5, 40, 3).double()
    predicted = wanted**2 + draw(9, 40, 3)
    assert label_metrics.regression_scores(predicted, wanted) == pytest.approx(
        {
            "pearson": float(functional.pearson_corrcoef(predicted, wanted).mean()),
            "spearman": float(functional.spearman_corrcoef(predicted, wanted).mean()),
        }
    )


def test_a_right_document_ranks_behind_the_wrong_ones_that_tie_with_it(draw):
    scores, right = draw(8, 30).float(), [3, 4, 11, 29]
    ranking = sorted(range(1, 30), key=lambda document: (-scores[document], document in right))
    assert _ranks(scores, right, 0).tolist() == [rank for rank, each in enumerate(ranking, start=1) if each in right]


def test_a_model_that_has_diverged_finds_nothing():
    samples = [Embedded([key, key + 10], np.array([key + 10]), torch.full((2, 4), torch.nan)) for key in range(4)]
    assert retrieval_scores(samples, [1], "cosine") == {"recall_at_1": 0, "mrr": 1 / 4}


def test_logits_in_pieces_give_the_same_step(monkeypatch):
    (whole,) = take_steps("bert_tag")
    monkeypatch.setattr(labelled_task, "_LOGITS_AT_ONCE", 20)
    (pieces,) = take_steps("bert_tag")
    assert pieces.loss == pytest.approx(whole.loss, rel=1e-6)
    torch.testing.assert_close(pieces.gradient, whole.gradient, rtol=1e-5, atol=1e-7)
