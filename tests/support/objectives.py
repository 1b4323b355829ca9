"""A task for each objective, and its loss written out plainly over transformers' model."""

import re
import types
from pathlib import Path

import torch
import transformers
from torch.nn.functional import logsigmoid

from isotron.data.text.tokenizer import byte_tokenizer
from tests.support import reference
from tests.support.runs import on_rows, write_jsonl

encode = byte_tokenizer().text_to_ids

# Without EOS, an empty completion is fully masked. So the second and the fifth pair are invalid, but one side each.
ROWS = [
    {"prompt": "Name a colour.", "chosen": " Red", "rejected": " Seven and a half", "label": True},
    {"prompt": "Say nothing.", "chosen": "", "rejected": " No", "label": False},
    {"prompt": "Count.", "chosen": " one two three four five six", "rejected": "?", "label": False},
    {"prompt": "?", "chosen": "!", "rejected": "??", "label": True},
    {"prompt": "Hush.", "chosen": " Yes", "rejected": "", "label": True},
    {"prompt": "A long question that has a short answer?", "chosen": " Sí", "rejected": " Non", "label": False},
    {"prompt": "Bye.", "chosen": " Farewell", "rejected": " Hello", "label": True},
]


def from_the_manual():
    """The worked example in the docs, as a module."""
    text = (Path(__file__).parents[2] / "docs" / "objectives.md").read_text()
    module = types.ModuleType("example")
    exec(
        next(block for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL) if "class Clipped" in block),
        vars(module),
    )
    return module


def __getattr__(name):
    """Give the manual's objective to a `_target_` that names it here."""
    if name != "ClippedPolicyGradient":
        raise AttributeError(name)
    return from_the_manual().ClippedPolicyGradient


def log_probs(model, prompt, completion):
    ids = torch.tensor(encode(prompt) + encode(completion))
    each = model(ids[None]).logits[0, :-1].double().log_softmax(1)[range(len(ids) - 1), ids[1:]]
    return each[len(encode(prompt)) - 1 :]


class ObjectiveTask(reference.Oracle):
    """The policy is some way from its reference, or DPO and KTO would start with every log-ratio at 0."""

    extra = ()

    def __init__(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.source = folder, folder / "policy"
        self.reference = reference.save_tiny_model("llama", folder / "reference")
        self.save(reference.load(self.reference).float())
        byte_tokenizer().backend.save_pretrained(self.source)
        self.rows = [self.row(i, row) for i, row in enumerate(ROWS)]
        self.overrides = [
            f"model.restore_from_path={self.source}",
            *on_rows(write_jsonl(folder / "rows.jsonl", self.rows)),
            *self.extra,
        ]
        if self.recipe in ("gpt_dpo", "gpt_kto"):
            self.overrides.append(f"model.reference_path={self.reference}")

    def save(self, model):
        model.model.norm.weight.data *= 0.8
        model.save_pretrained(self.source)

    def row(self, number, row):
        return row

    def load(self):
        return reference.load(self.source)

    def log_ratio(self, model, prompt, completion):
        with torch.no_grad():
            baseline = log_probs(reference.load(self.reference).to(model.dtype), prompt, completion)
        return (log_probs(model, prompt, completion) - baseline).sum()

    def expected_step(self, dtype=torch.float64):
        return self.expected(dtype)[0]

    def expected(self, dtype=torch.float64):
        model = self.load().to(dtype)
        loss, metrics = self.loss(model)
        return reference.Expected.of(loss, model, self.source), {
            name: float(value.detach()) for name, value in metrics.items()
        }


class Preferences(ObjectiveTask):
    recipe = "gpt_dpo"

    def reward(self, model, prompt, completion):
        return 0.1 * self.log_ratio(model, prompt, completion)

    def loss(self, model):
        valid = [row for row in self.rows if row["chosen"] and row["rejected"]]
        chosen, rejected = (
            torch.stack([self.reward(model, row["prompt"], row[side]) for row in valid])
            for side in ("chosen", "rejected")
        )
        metrics = {"rewards_chosen": chosen.mean(), "accuracy": (chosen > rejected).float().mean()}
        return -logsigmoid(chosen - rejected).mean(), metrics


class Rewards(Preferences):
    recipe = "gpt_reward"

    def save(self, model):
        model.config.num_labels = 1
        reference.randomised(transformers.LlamaForSequenceClassification(model.config)).save_pretrained(self.source)

    def load(self):
        return reference.load(self.source, transformers.LlamaForSequenceClassification)

    def reward(self, model, prompt, completion):
        return model(torch.tensor([encode(prompt + completion)])).logits[0, 0]


class Labels(ObjectiveTask):
    recipe, extra = "gpt_kto", ("model.objective.undesirable_weight=1.5",)

    def row(self, number, row):
        return {"prompt": row["prompt"], "completion": row["chosen"], "label": row["label"]}

    def loss(self, model):
        valid = [row for row in self.rows if row["completion"]]
        mismatched = [self.log_ratio(model, row["prompt"], valid[i - 1]["completion"]) for i, row in enumerate(valid)]
        kl = torch.stack(mismatched).mean().detach()
        assert min(mismatched) < 0 < kl  # So that clamping each one would differ.
        ratios = torch.stack([self.log_ratio(model, row["prompt"], row["completion"]) for row in valid])
        good = torch.tensor([row["label"] for row in valid])
        losses = torch.where(
            good, 1 - torch.sigmoid(0.1 * (ratios - kl)), 1.5 * (1 - torch.sigmoid(0.1 * (kl - ratios)))
        )
        return losses.mean(), {"kl": kl, "rewards_rejected": 0.1 * ratios[~good].mean()}


class Rollouts(ObjectiveTask):
    recipe, extra = "gpt_sft", ("model.objective={_target_:tests.support.objectives.ClippedPolicyGradient,clip:0.2}",)

    def row(self, number, row):
        with torch.no_grad():
            old = log_probs(reference.load(self.reference), row["prompt"], row["chosen"]).tolist()
        return {"prompt": row["prompt"], "completion": row["chosen"], "advantage": number - 2.5, "old_log_probs": old}

    def loss(self, model):
        losses, were_clipped = [], []
        for row in self.rows:
            ratios = (log_probs(model, row["prompt"], row["completion"]) - torch.tensor(row["old_log_probs"])).exp()
            losses.append(-torch.minimum(ratios * row["advantage"], ratios.clamp(0.8, 1.2) * row["advantage"]))
            were_clipped.append((ratios - 1).abs() > 0.2)
        share = torch.cat(were_clipped).float().mean()
        assert 0 < share < 1
        return reference.reduce(losses), {"clipped": share}


OBJECTIVE_TASKS = {"dpo": Preferences, "kto": Labels, "reward": Rewards, "clipped": Rollouts}
