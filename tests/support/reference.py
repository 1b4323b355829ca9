"""The independent reference: transformers, on one unpadded sample at a time."""

import copy
from dataclasses import dataclass

import pytest
import torch
import transformers

from isotron.configs.job import RECIPES
from isotron.convert.lazy import LazyTensor
from isotron.convert.source import open_source
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.training.callbacks.probe import relative_error

TOLERANCE = 1e-5
VOCAB_SIZE = 259  # No tensor-parallel size in the tests divides it.
_FP16_LOSS_SCALE = 256

LLAMA_LIKE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
}
_ROPE = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
TINY_MODELS = {
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 128}),
    "llama": ("llama", {**LLAMA_LIKE, "tie_word_embeddings": True}),
    "llama-untied-biased": ("llama", {**LLAMA_LIKE, "attention_bias": True, "mlp_bias": True}),
    "llama-linear-rope": ("llama", {**LLAMA_LIKE, "rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama3-rope": (
        "llama",
        {
            **LLAMA_LIKE,
            "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_ROPE},
        },
    ),
    "mistral-window": ("mistral", {**LLAMA_LIKE, "sliding_window": 9}),
    "qwen2-yarn": ("qwen2", {**LLAMA_LIKE, "rope_parameters": {"rope_type": "yarn", **_ROPE}}),
    "qwen3": ("qwen3", {**LLAMA_LIKE, "head_dim": 16}),
}


def randomised(model, std=0.15):
    """transformers starts biases at 0 and norms at 1, which would hide a mix-up among them.

    Wider models need a smaller `std`, and so does T5, which does not scale its attention scores. Otherwise their
    softmax saturates, and magnifies rounding until a test's verdict depends on the processor.
    """
    generator = torch.Generator().manual_seed(0)
    is_zero_centered = type(model).__name__.startswith(("Gemma", "Nemotron"))  # Their norms add the 1 themselves.
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight") and not is_zero_centered
            parameter.copy_(is_gain + std * torch.randn(parameter.shape, generator=generator))
    return model


def save_tiny_model(name, folder, **changes):
    model_type, options = TINY_MODELS[name]
    return save_random_model(model_type, folder, options | changes)


def save_random_model(model_type, folder, options, model_class=transformers.AutoModelForCausalLM, std=0.15):
    options = {"vocab_size": VOCAB_SIZE, "bos_token_id": 256, "eos_token_id": 257, **options}
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(options))  # It edits the RoPE's dict.
    randomised(model_class.from_config(config), std).save_pretrained(folder)
    byte_tokenizer().backend.save_pretrained(folder)
    return folder


def load(folder, model_class=transformers.AutoModelForCausalLM):
    """Load a model in fp64, so that the reference adds next to no rounding of its own, whatever the processor."""
    plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return model_class.from_pretrained(folder, dtype="float64", **plain).eval()


def assert_close(ours, exact):
    """torch's tolerance for fp32, whatever the precision of `exact`."""
    torch.testing.assert_close(ours, exact, rtol=1.3e-6, atol=1e-5, check_dtype=False)


def by_stored_name(tensors, family):
    return {family.renamed(name): tensor for name, tensor in tensors.items()}


@dataclass
class Expected:
    loss: float
    gradient: dict

    @classmethod
    def of(cls, loss, model, folder, recipe="gpt_sft"):
        """The gradient is rearranged by the import tables, which the equal losses vouch for."""
        scale = _FP16_LOSS_SCALE if model.dtype == torch.float16 else 1
        (scale * loss).backward()
        source = open_source(str(folder), recipe.split("_")[0], RECIPES[recipe].schema.architecture)
        theirs = {name: each.grad.double() / scale for name, each in model.named_parameters() if each.grad is not None}
        theirs = source.family.as_in_rules({name: LazyTensor.of(each) for name, each in theirs.items()})
        rules = {
            name: rule for name, rule in source.family.rules(source.architecture).items() if rule.sources[0] in theirs
        }
        gradient = {name: rule.combine([theirs[each] for each in rule.sources]).whole() for name, rule in rules.items()}
        assert sum(map(torch.numel, gradient.values())) == sum(each.shape.numel() for each in theirs.values())
        return cls(loss.item(), gradient)

    def check(self, step, tolerance=TOLERANCE):
        assert step.loss == pytest.approx(self.loss, rel=TOLERANCE)
        assert relative_error(step.gradient, self.gradient) < tolerance
        norm = sum(tensor.double().square().sum() for tensor in self.gradient.values()).sqrt().item()
        assert step.grad_norm == pytest.approx(norm, rel=tolerance)


class Oracle:
    """A job whose step transformers can take."""

    def expected_step(self, dtype=torch.float64):
        raise NotImplementedError

    def check_rounding(self, step, dtype):
        """A step in half precision may be twice as far from the exact one as transformers' is."""
        exact = self.expected_step().gradient
        assert relative_error(step.gradient, exact) < 2 * relative_error(self.expected_step(dtype).gradient, exact)


def answer_losses(model, folder, rows, eos=False):
    """Return the losses of each row's answer tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    losses = []
    for row in rows:
        prompt = tokenizer.encode(row["input"], add_special_tokens=False)
        answer = tokenizer.encode(" " + row["output"], add_special_tokens=False) if row["output"] else []
        ids = torch.tensor(prompt + answer + [tokenizer.eos_token_id] * eos)
        each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        losses.append(each[max(len(prompt) - 1, 0) :])
    return losses


def reduce(losses, reduction="per_sample"):
    if reduction == "per_token":
        return torch.cat(losses).mean()
    return torch.stack([each.mean() for each in losses if len(each)]).mean()


def expected_step(folder, rows, reduction="per_sample", dtype=torch.float64):
    model = load(folder).to(dtype)
    return Expected.of(reduce(answer_losses(model, folder, rows), reduction), model, folder)
