"""Whole runs in one process, through the public interface."""

from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import isotron
from isotron import IsotronError
from isotron.configs.job import RECIPES
from isotron.convert.checkpoint.manifest import Manifest
from isotron.models import MegatronGPTModel
from tests.support.runs import QUIET, UNEVEN_ROWS, bare_model, logged, on_rows, train, validate, write_jsonl


@pytest.fixture
def rows():
    return on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS), batch_size=3)


class Weights(Callback):
    def __init__(self):
        self.by_step = []

    def on_train_batch_end(self, trainer, model, *args):
        state = trainer.optimizers[0].state
        tensors = [*model.parameters(), *(tensor for each in state.values() for tensor in each.values())]
        self.by_step.append(torch.cat([tensor.detach().flatten() for tensor in tensors]))


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_learns_its_built_in_data(recipe, caplog):
    size = {"bert_classify": 32, "bert_embed": 8}.get(recipe)  # A random BERT needs 32 rows to learn to classify.
    batch = [f"model.global_batch_size={size}"] if size else []
    train(recipe, "run", "trainer.max_steps=12", "model.optim.lr=3e-3", "trainer.limit_val_batches=2", *batch)
    losses = logged("run", "val_loss")
    # A projector alone has little hold on a random language model. Two losses start low: at 0.5, and at 1.1.
    assert losses[12] < losses[0] - (0.05 if recipe in ("neva_pretrain", "gpt_kto", "bert_classify") else 0.3)
    assert "built-in data" in caplog.text


def test_the_run_folder(rows):
    train(
        "gpt_sft", "run", *rows, "trainer.max_epochs=3", "trainer.val_check_interval=4", "trainer.log_every_n_steps=2"
    )
    assert logged("run", "consumed_samples") == {2: 6, 4: 10, 6: 14, 8: 20, 9: 21}
    for name in ("reduced_train_loss", "grad_norm", "lr", "tokens_per_second"):
        assert list(logged("run", name)) == [2, 4, 6, 8, 9]
    assert list(logged("run", "val_loss")) == [0, 4, 8, 9]

    events = EventAccumulator("run").Reload().Scalars("val_loss")
    assert {event.step: event.value for event in events} == pytest.approx(logged("run", "val_loss"))
    assert validate("gpt_sft", "model.restore_from_path=run/model", *rows)["val_loss"] == logged("run", "val_loss")[9]


@pytest.mark.parametrize(
    ("limits", "validated"),
    [
        ([], [3]),
        (["trainer.max_steps=5", "trainer.max_epochs=1"], [3]),
        (["trainer.max_steps=5", "trainer.max_epochs=-1", "trainer.val_check_interval=1.0"], [3, 5]),
        (["trainer.max_epochs=2", "trainer.val_check_interval=0.7"], [2, 4, 6]),
    ],
)
def test_length_in_steps_or_epochs(rows, limits, validated):
    train("gpt_sft", "run", *rows, "trainer.validate_at_start=false", *limits)
    assert list(logged("run", "val_loss")) == validated


def test_a_fully_masked_step_changes_nothing_but_the_counters(rows):
    weights = Weights()
    train("gpt_sft", "run", *rows, "model.global_batch_size=1", "trainer.max_steps=3", callbacks=[weights])
    assert (logged("run", "reduced_train_loss")[2], logged("run", "grad_norm")[2]) == (0, 0)
    assert torch.equal(weights.by_step[0], weights.by_step[1])
    assert not torch.equal(weights.by_step[1], weights.by_step[2])
    assert logged("run", "lr")[3] < logged("run", "lr")[2] < logged("run", "lr")[1]
    assert Manifest.read(Path("run/checkpoints/step-00000003")).optimizer_updates == 2


def test_a_non_finite_loss_stops_before_the_update(rows):
    class Poison(Callback):
        def on_train_start(self, trainer, model):
            model.network[0].decoder.final_layernorm.bias.data[0] = float("nan")

    model = bare_model("gpt_sft", *rows, callbacks=[Poison()])
    with pytest.raises(IsotronError, match=r"Step 1 was not taken: reduced_train_loss is nan.*rows\.jsonl:1"):
        model.trainer.fit(model)
    assert sum(int(parameter.isnan().sum()) for parameter in model.parameters()) == 1


@pytest.mark.parametrize("optimizer", ["fused_adam", "distributed_fused_adam"])
def test_bf16_keeps_fp32_master_weights(llama, rows, optimizer):
    """The updates are far below bf16's resolution, and the weights start with digits that it lacks."""
    settings = [f"model.restore_from_path={llama}", f"model.optim.name={optimizer}", "model.optim.lr=1e-6", *rows]
    model = train("gpt_sft", "bf16", "trainer.precision=bf16", *settings)
    train("gpt_sft", "fp32", *settings)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    assert {parameter.main_grad.dtype for parameter in model.parameters()} == {torch.float32}
    assert logged("bf16", "val_loss") == pytest.approx(logged("fp32", "val_loss"), rel=1e-2)

    start = load_file(llama / "model.safetensors")["model.norm.weight"]
    moved = load_file("bf16/model/model_weights.safetensors")["decoder.final_layernorm.weight"] - start
    assert 0 < moved.abs().max() < 4e-6


def test_users_callbacks_and_loggers_work(rows):
    epochs = []

    class Epochs(Callback):
        def on_train_epoch_end(self, trainer, model):
            epochs.append((trainer.current_epoch, trainer.global_step))

    settings = [*QUIET, *rows, "trainer.max_steps=50", "trainer.val_check_interval=3", "model.optim.lr=0"]
    cfg = isotron.load_recipe("gpt_sft", settings)
    callbacks = [Epochs(), EarlyStopping("val_loss", patience=1), LearningRateMonitor()]
    trainer = isotron.build_trainer(cfg, callbacks=callbacks, loggers=[CSVLogger("csv", name="", version="")])
    model = MegatronGPTModel(cfg.model, trainer)
    trainer.fit(model)
    assert epochs == [(0, 3), (1, 6)]
    assert {"reduced_train_loss", "val_loss"} <= set(Path("csv/metrics.csv").read_text().splitlines()[0].split(","))
    assert trainer.validate(model, verbose=False)[0]["val_samples"] == 5


def test_an_unsuitable_trainer_is_refused():
    cfg = isotron.load_recipe("gpt_sft")
    with pytest.raises(IsotronError, match=r"needs a Trainer from isotron\.build_trainer"):
        MegatronGPTModel(cfg.model, Trainer(logger=False))


def test_weights_edited_before_the_trainer_starts_are_kept(rows):
    cfg = isotron.load_recipe("gpt_sft", [*QUIET, *rows])
    model = MegatronGPTModel(cfg.model)
    model.network[0].embedding.word_embeddings.weight.data.zero_()
    (metrics,) = isotron.build_trainer(cfg).validate(model, verbose=False)
    assert metrics["val_loss"] == pytest.approx(torch.tensor(258).log().item())


def test_a_trainer_can_save_a_checkpoint_after_another_has_scored_its_model(rows):
    model = train("gpt_sft", "run", *rows, "trainer.max_steps=1")
    first = model.trainer
    isotron.build_trainer(isotron.load_recipe("gpt_sft", [*QUIET, *rows])).validate(model, verbose=False)
    first.save_checkpoint("late")
    late, own = (Manifest.read(Path(name)) for name in ("late", "run/checkpoints/step-00000001"))
    assert (late.global_step, late.identity) == (1, own.identity)
