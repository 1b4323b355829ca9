"""A task takes one file and a registration. An objective gets DPO's guards by saying that it needs a reference."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from isotron import IsotronError, tasks
from isotron.commands.main import main
from isotron.losses import Objective
from isotron.models import MegatronGPTModel
from isotron.training.callbacks.probe import relative_error
from tests.support.runs import bare_model, logged, take_steps, train, write_jsonl
from tests.tasks.classification import ClassificationTask

ROWS = [{"text": "Fine.", "label": 2}, {"text": "", "label": 1}, {"text": "Not at all what I had hoped", "label": 0}]


@pytest.fixture
def job(llama, monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", [ClassificationTask, *tasks.TASKS])
    write_jsonl("rows.jsonl", ROWS)
    return [
        f"model.restore_from_path={llama}",
        "model.objective={_target_: tests.tasks.classification.Classification, classes: 3}",
        "model.data.train_ds.file_names=[rows.jsonl]",
        "model.data.validation_ds.file_names=[rows.jsonl]",
        "model.global_batch_size=3",
    ]


def test_a_new_head_gets_the_loss_and_gradient_of_one_sample_at_a_time(job, llama):
    model = bare_model("gpt_sft", *job)
    model.save_to("start")
    head = load_file("start/model_weights.safetensors")["class_head.weight"].requires_grad_()
    body = transformers.AutoModel.from_pretrained(llama)
    losses = []
    for row in filter(lambda row: row["text"], ROWS):
        hidden = body(torch.tensor([model.tokenizer.text_to_ids(row["text"])])).last_hidden_state[0, -1]
        losses.append(torch.nn.functional.cross_entropy(head @ hidden, torch.tensor(row["label"])))
    loss = torch.stack(losses).mean()
    loss.backward()
    expected = {"class_head.weight": head.grad, "embedding.word_embeddings.weight": body.embed_tokens.weight.grad}

    for size in (1, 3):
        (step,) = take_steps("gpt_sft", *job, f"model.micro_batch_size={size}")
        assert step.loss == pytest.approx(loss.item(), rel=1e-5)
        assert relative_error({name: step.gradient[name] for name in expected}, expected) < 1e-5


def test_it_trains_under_lora_reports_its_metric_and_is_restored(job, monkeypatch):
    trained = train("gpt_sft", "run", *job, "model.peft.peft_scheme=lora", "trainer.max_steps=8", "model.optim.lr=0.05")
    assert logged("run", "val_accuracy")[8] == 1
    assert logged("run", "val_masked_samples")[8] == 1
    tokens = torch.arange(5)[None]
    restored = MegatronGPTModel.restore_from("run/model")
    torch.testing.assert_close(restored(tokens), trained.eval()(tokens))
    assert restored(tokens).shape == (1, 5, 3)
    with pytest.raises(IsotronError, match="predicts no tokens"):
        restored.generate(["Hello"])
    with pytest.raises(SystemExit, match=r"cannot have.*model\.head"):
        main(["export", "run/model", "exported"])
    monkeypatch.setattr(tasks, "TASKS", tasks.TASKS[1:])
    with pytest.raises(IsotronError, match="has a head that none"):
        MegatronGPTModel.restore_from("run/model")


class Drift(Objective):
    needs_reference = True

    def __call__(self, batch):
        return batch.log_probs - batch.fields["reference"]


DRIFT = "model.objective={_target_: tests.tasks.test_new_task.Drift}"


def test_an_objective_that_needs_a_reference_is_given_the_first_weights():
    first, second = take_steps("gpt_sft", DRIFT, "model.optim.sched=null", steps=2)
    assert first.loss == pytest.approx(0, abs=1e-6)
    assert second.loss < -1e-3


def test_it_is_warned_as_dpo_is(caplog):
    take_steps("gpt_sft", DRIFT, "model.hidden_dropout=0.1")
    assert "The policy has dropout" in caplog.text
    model = bare_model("gpt_sft", DRIFT, "trainer.limit_val_batches=1")
    model.trainer.validate(model, verbose=False)
    assert "compared with itself" in caplog.text


def test_a_binary_field_must_be_one_that_is_read():
    objective = Drift()
    objective.binary_fields = ("label",)
    with pytest.raises(IsotronError, match="binary_fields has 'label'"):
        MegatronGPTModel({}, objective=objective)


def test_it_is_refused_for_a_reward_model_as_dpo_is():
    with pytest.raises(IsotronError, match="A reward model predicts no tokens"):
        take_steps("gpt_sft", DRIFT, "model.reward_head=true")
