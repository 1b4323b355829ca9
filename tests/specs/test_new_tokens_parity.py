"""The whole gradient with new tokens, with and without LoRA, against transformers at each kind of layout."""

from functools import cache

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from isotron.commands.main import main
from tests.support import bert_tasks, encoder_families, families, reference, tasks
from tests.support.ranks import CP2, DISTRIBUTED, INTERLEAVED, PP2, SP, TP2
from tests.support.runs import UNEVEN_ROWS, bare_model, on_rows, take_steps, write_jsonl

WORDS = ["colour", "three", "question", "home", "far"]
ADD = f"model.tokenizer.add_tokens=[{','.join(WORDS)}]"
EP2 = "model.expert_model_parallel_size=2"
SCALE = 6 / 4
LORA = [
    "model.peft.peft_scheme=lora",
    *(f"model.peft.lora_tuning.{key}" for key in ("adapter_dim=4", "alpha=6", "row_init_method=xavier")),
]


class GPT(tasks.GPT):
    def save(self):
        reference.save_tiny_model("llama", self.source, vocab_size=258)
        self.data = on_rows(write_jsonl(self.folder / "rows.jsonl", UNEVEN_ROWS))


class Experts(GPT):
    model_class = transformers.MixtralForCausalLM

    def save(self):
        families.save("mixtral", self.source, num_hidden_layers=2)
        self.data = on_rows(write_jsonl(self.folder / "rows.jsonl", UNEVEN_ROWS))


class T5(tasks.T5):
    def losses(self, model, split):
        encode, losses = transformers.AutoTokenizer.from_pretrained(self.source).encode, []
        for row in (row for row in UNEVEN_ROWS if row["output"]):
            source, target = torch.tensor([[*encode(row["input"]), tasks.EOS]]), torch.tensor([encode(row["output"])])
            losses.append(cross_entropy(model(source, labels=target).logits[0], target[0], reduction="none"))
        return [losses]


class FlanT5(T5, tasks.FlanT5):
    pass


class Classify(encoder_families.Classify):
    def encode(self, *texts):
        options = {"truncation": True, "max_length": bert_tasks.MAX_LENGTH, "return_token_type_ids": False}
        return transformers.AutoTokenizer.from_pretrained(self.source)(*texts, return_tensors="pt", **options)


class PretrainOnText(encoder_families.Pretrain):
    documents = ("the far home.", "a colour? three dog", "cat", "far far question and so on")

    def __init__(self, name, folder):
        self.source, self.model_class = folder / "model", transformers.AutoModelForMaskedLM
        encoder_families.save(name, self.ending, self.source)
        self.prefix = write_jsonl(folder / "texts.jsonl", [{"text": text} for text in self.documents])

    @property
    def overrides(self):
        return [*super().overrides, ADD, "model.make_vocab_size_divisible_by=1"]


JOBS = {
    **{job.__name__: job for job in (GPT, Experts, T5, FlanT5)},
    "MPNet classifier": lambda folder: Classify("mpnet", folder),
    "DistilBERT": lambda folder: PretrainOnText("distilbert", folder),
    "ModernBERT": lambda folder: PretrainOnText("modernbert", folder),
}


def gradient_of_adapters(whole, model):
    """Apply the chain rule to the gradient of the merged model."""
    values = {shard.name: shard.parameter.detach().double().cpu() for shard in model._runtime.engine.shards}
    ids = list(model._spec.description.lora["trainable_tokens"])
    assert set(model.tokenizer.backend.convert_tokens_to_ids(WORDS)) <= set(ids)
    gradient = {name: each for name, each in whole.items() if name.startswith(("classifier.", "pooler."))}
    for name, each in whole.items():
        module, _, kind = name.rpartition(".")
        if kind == "weight" and ".linear_" in module:
            gradient[f"{module}.lora_a"] = SCALE * values[f"{module}.lora_b"].mT @ each
            gradient[f"{module}.lora_b"] = SCALE * each @ values[f"{module}.lora_a"].mT
        elif module.endswith(("word_embeddings", "output_layer")):
            gradient[f"{module}.token_rows.update"] = each[ids]
    return gradient


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    @cache
    def prepare(name, has_lora):
        """Return a job's arguments, and transformers' step on the export of the model that it starts with."""
        folder = tmp_path_factory.mktemp("job")
        job = JOBS[name](folder)
        arguments = [job.recipe, *job.overrides, ADD, *LORA * has_lora]
        model = bare_model(*arguments)
        model.save_to(folder / "saved")
        main(["export", str(folder / "saved"), str(folder / "start")])
        job.source = folder / "start"
        step = job.expected_step()
        assert step.gradient["embedding.word_embeddings.weight"][-5:].any()
        gradient = gradient_of_adapters(step.gradient, model) if has_lora else step.gradient
        return arguments, reference.Expected(step.loss, gradient)

    return prepare


def first_step(*arguments):
    return take_steps(*arguments)[0]


@pytest.mark.parametrize(
    ("name", "has_lora", "ranks", "layout"),
    [
        *(("GPT", has_lora, 2, layout) for has_lora in (False, True) for layout in ([DISTRIBUTED], [CP2], [TP2, SP])),
        ("GPT", False, 2, [PP2]),
        ("GPT", True, 2, [PP2, INTERLEAVED]),
        ("GPT", True, 1, []),
        ("Experts", False, 2, [EP2]),
        ("Experts", True, 2, [EP2]),
        ("Experts", True, 2, [TP2]),
        ("FlanT5", False, 2, [TP2]),
        ("T5", True, 2, [PP2]),
        ("MPNet classifier", True, 2, [TP2, SP]),
        ("DistilBERT", False, 2, [TP2, SP]),
        ("ModernBERT", False, 2, [PP2]),
    ],
)
def test_loss_and_gradient_equal_transformers(prepared, on_ranks, name, has_lora, ranks, layout):
    arguments, expected = prepared(name, has_lora)
    expected.check(on_ranks(ranks, first_step, *arguments, *layout)[0])
