"""Measures how much splitting a batch changes the balancing loss's gradient, in Isotron and in megatron-core."""

import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor

from benchmarks.harness import print_table
from benchmarks.ours import open_model
from isotron.commands.console import configure_console
from isotron.commands.launch.jobs import muted
from isotron.data.text.tokenizer import byte_tokenizer
from isotron.parallel import mcore
from isotron.parallel.groups import Groups
from isotron.parallel.patches import megatron_on
from isotron.training.callbacks.probe import GradientProbe

SAMPLES = 16
LENGTH = 64
EXPERTS = 8
TOPK = 2
WIDTH = 64
MICRO_BATCH_SIZES = (1, 2, 4, 8, 16)


def main() -> None:
    configure_console()
    with tempfile.TemporaryDirectory(prefix="isotron-") as folder, muted():
        model = _saved_model(Path(folder))
        hidden, weight = _routers_input(model, folder)
        exact = _one_batch(hidden, weight)
        rows = []
        for size in MICRO_BATCH_SIZES:
            theirs = [_megatrons(hidden, weight, size, kind) for kind in ("aux_loss", "global_aux_loss")]
            errors = [(each - exact).norm() / exact.norm() for each in (_ours(folder, size), *theirs)]
            rows.append([str(size), *(f"{error:.1e}" for error in errors)])
    header = ["micro-batch", "Isotron", "megatron-core's aux_loss", "its global_aux_loss"]
    print_table(f"The router's gradient for {SAMPLES} samples: relative L2 distance from one batch", header, rows)


def _saved_model(folder: Path) -> Any:
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 4, "num_key_value_heads": 4}
    experts = {"num_local_experts": EXPERTS, "num_experts_per_tok": TOPK}
    config = transformers.MixtralConfig(**sizes, **experts, num_hidden_layers=1, vocab_size=259, eos_token_id=257)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.save_pretrained(folder)
    byte_tokenizer().backend.save_pretrained(folder)
    return model.double()


def _job(folder: str, size: int, coeff: float) -> list[str]:
    """Build a job on whole windows of the built-in text. Equal lengths and no padding favour megatron-core."""
    job = [f"model.restore_from_path='{folder}'", f"model.data.seq_length={LENGTH}", "trainer.precision=32"]
    job += [f"model.global_batch_size={SAMPLES}", f"model.micro_batch_size={size}", f"model.moe_aux_loss_coeff={coeff}"]
    return [
        *job,
        "model.hidden_dropout=0",
        "model.attention_dropout=0",
        "trainer.max_steps=1",
        "trainer.limit_val_batches=0",
    ]


@torch.no_grad()
def _routers_input(model: Any, folder: str) -> tuple[Tensor, Tensor]:
    """Compute the router's `[samples, length, hidden]` input with transformers in fp64. Return its weight too."""
    samples = open_model("gpt_pretrain", _job(folder, 1, 0))._runtime.data.training.batch(0).samples
    router = model.model.layers[0].mlp.gate
    seen = []
    router.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model(torch.tensor([sample.tokens.tolist() for sample in samples]))
    return seen[0].view(SAMPLES, LENGTH, WIDTH), router.weight.detach()


def _one_batch(hidden: Tensor, weight: Tensor) -> Tensor:
    weight = weight.clone().requires_grad_()
    logits = hidden.flatten(0, 1) @ weight.T
    choices = logits.topk(TOPK).indices.flatten()
    shares = torch.bincount(choices, minlength=EXPERTS) / len(choices)
    return torch.autograd.grad(EXPERTS * (shares * logits.softmax(1).mean(0)).sum(), weight)[0]


def _ours(folder: str, size: int) -> Tensor:
    """Measure what the balancing loss adds to the router's gradient in a real step."""
    gradients = []
    for coeff in (0, 1):
        model = open_model("gpt_pretrain", _job(folder, size, coeff), probe := GradientProbe())
        model.trainer.fit(model)
        (gradient,) = (tensor for name, tensor in probe.steps[0].gradient.items() if "router" in name)
        gradients.append(gradient.double().cpu())
    return gradients[1] - gradients[0]


def _megatrons(hidden: Tensor, weight: Tensor, size: int, kind: str) -> Tensor:
    """Run megatron-core's router on the same logits, and average the micro-batches as its schedule would."""
    from megatron.core.transformer.moe import router as module

    sizes = {"num_layers": 1, "hidden_size": WIDTH, "num_attention_heads": 4, "num_moe_experts": EXPERTS}
    routing = {"moe_router_topk": TOPK, "moe_router_load_balancing_type": kind, "moe_aux_loss_coeff": 1.0}
    groups = Groups.alone().for_megatron()
    groups.tp_cp = groups.tp_dp_cp = groups.tp
    weight = weight.clone().requires_grad_()
    losses = []

    def keep(router: Any, probs: Tensor, coeff: float, loss: Tensor, *_: Any, **__: Any) -> Tensor:
        losses.append(loss)
        return probs

    with megatron_on(hidden.device), patch.object(module.TopKRouter, "attach_and_log_load_balancing_loss", keep):
        router = module.TopKRouter(mcore.TransformerConfig(**sizes, **routing, add_bias_linear=False), groups)
        for micro_batch in hidden.split(size):
            router.routing((micro_batch.transpose(0, 1) @ weight.T).float())
    return torch.autograd.grad(torch.stack(losses).mean(), weight)[0]


if __name__ == "__main__":
    main()
