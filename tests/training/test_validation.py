import pytest
import torch

from isotron import IsotronError
from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, bare_model, on_rows, validate, write_jsonl


@pytest.fixture
def score(llama):
    rows = on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS))
    return lambda *overrides: validate("gpt_sft", f"model.restore_from_path={llama}", *rows, *overrides)


@pytest.fixture
def expected(llama):
    def metrics(rows, dropped=0, suffix=""):
        with torch.no_grad():
            losses = reference.answer_losses(reference.load(llama), llama, rows)
        values = {
            "val_loss": pytest.approx(reference.reduce(losses).item(), rel=1e-5),
            "val_token_loss": pytest.approx(reference.reduce(losses, "per_token").item(), rel=1e-5),
            "val_samples": sum(len(each) > 0 for each in losses),
            "val_tokens": sum(map(len, losses)),
            "val_masked_samples": sum(len(each) == 0 for each in losses),
            "val_dropped_samples": dropped,
        }
        return {"global_step": 0} | {name + suffix: value for name, value in values.items()}

    return metrics


@pytest.mark.parametrize(("global_size", "micro_size"), [(1, 1), (2, 1), (3, 2), (7, 3), (16, 16)])
def test_every_sample_is_scored_once_at_any_batch_size(score, expected, global_size, micro_size):
    assert score(f"model.global_batch_size={global_size}", f"model.micro_batch_size={micro_size}") == expected(
        UNEVEN_ROWS
    )


@pytest.mark.parametrize(("global_size", "kept"), [(3, 6), (4, 4), (7, 7)])
def test_drop_last_chooses_samples_and_keeps_the_formula(score, expected, global_size, kept):
    metrics = score("model.data.validation_drop_last=true", f"model.global_batch_size={global_size}")
    assert metrics == expected(UNEVEN_ROWS[:kept], dropped=7 - kept)


def test_drop_last_that_leaves_nothing_is_an_error(score):
    with pytest.raises(IsotronError, match=r"leaves nothing of rows\.jsonl: 7 samples"):
        score("model.data.validation_drop_last=true", "model.global_batch_size=8")


@pytest.mark.parametrize(("limit", "kept"), [("2", 6), ("1", 3), ("0.6", 4), ("1.0", 7), ("50", 7)])
def test_the_limit_counts_global_batches_or_a_share_of_the_samples(score, expected, limit, kept):
    assert score(f"trainer.limit_val_batches={limit}", "model.global_batch_size=3") == expected(UNEVEN_ROWS[:kept])


def test_per_token_reduction_is_pooled_over_batches(score):
    metrics = score("model.loss.reduction=per_token", "model.global_batch_size=2")
    assert metrics["val_loss"] == pytest.approx(metrics["val_token_loss"], rel=1e-6)


def test_several_files_are_reported_each_and_together(score, expected):
    write_jsonl("a.jsonl", UNEVEN_ROWS[:3])
    write_jsonl("b.jsonl", UNEVEN_ROWS[3:])
    metrics = score("model.data.validation_ds.file_names=[a.jsonl,b.jsonl]")
    assert metrics == expected(UNEVEN_ROWS) | expected(UNEVEN_ROWS[:3], suffix="_a") | expected(
        UNEVEN_ROWS[3:], suffix="_b"
    )
    named = score("model.data.validation_ds.file_names=[a.jsonl,b.jsonl]", "model.data.validation_ds.names=[x,y]")
    assert named["val_loss_y"] == metrics["val_loss_b"]


def test_the_test_split_needs_no_other_data(llama, expected):
    write_jsonl("rows.jsonl", UNEVEN_ROWS)
    settings = ["model.data.test_ds.file_names=rows.jsonl", "model.data.train_ds.add_eos=false"]
    model = bare_model("gpt_sft", f"model.restore_from_path={llama}", *settings)
    (metrics,) = model.trainer.test(model, verbose=False)
    assert metrics == {name.replace("val_", "test_"): v for name, v in expected(UNEVEN_ROWS).items() if "val_" in name}
    with pytest.raises(IsotronError, match=r"no validation data\. Set model\.data\.validation_ds\.file_names"):
        model.trainer.validate(model)


def test_dropout_is_off(score, expected):
    assert score("model.hidden_dropout=0.5", "model.attention_dropout=0.5") == expected(UNEVEN_ROWS)
