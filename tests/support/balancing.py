"""The routers' losses from their definitions, on transformers' Qwen2-MoE, with the whole batch in one graph."""

import torch

from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, on_rows, write_jsonl

EXPERTS, TOPK = 4, 2
COEFF, Z_COEFF = 2.0, 0.1  # Large, so that an error in either loss shows in the whole gradient.


def save_model(folder):
    """Save a model whose second layer is dense, and whose other layers also have a gated shared expert."""
    sizes = {"num_experts": EXPERTS, "num_experts_per_tok": TOPK, "moe_intermediate_size": 16}
    options = {**reference.LLAMA_LIKE, **sizes, "shared_expert_intermediate_size": 24, "mlp_only_layers": [1]}
    return reference.save_random_model("qwen2_moe", folder, options)


def _load(logits):
    chosen = logits.topk(TOPK).indices.flatten()
    return torch.bincount(chosen, minlength=EXPERTS) / len(chosen)


def _balancing_loss(logits):
    return EXPERTS * (_load(logits) * logits.softmax(1).mean(0)).sum()


def expected_step(folder, rows, per_sample=False, dtype=torch.float64):
    """The step with both losses, and the routers' metrics."""
    model = reference.load(folder).to(dtype)
    routers = [layer.mlp.gate for layer in model.model.layers if hasattr(layer.mlp, "gate")]
    seen = {router: [] for router in routers}
    for router in routers:
        # The answer's last token is never an input.
        router.register_forward_hook(lambda own, inputs, _: seen[own].append(inputs[0][:-1] @ own.weight.T))
    loss = reference.reduce(reference.answer_losses(model, folder, [row for row in rows if row["output"]]))

    whole = [torch.cat(by_sample) for by_sample in seen.values()]
    if per_sample:
        balancing = sum(torch.stack([_balancing_loss(each) for each in layer]).mean() for layer in seen.values())
    else:
        balancing = sum(map(_balancing_loss, whole))
    z_loss = sum(logits.logsumexp(1).square().mean() for logits in whole)
    loads = EXPERTS * torch.cat([_load(logits) for logits in whole])
    metrics = {
        "moe_aux_loss": balancing,
        "moe_z_loss": z_loss,
        "moe_max_load": loads.max(),
        "moe_min_load": loads.min(),
    }

    expected = reference.Expected.of(loss + COEFF * balancing + Z_COEFF * z_loss, model, folder)
    expected.loss = loss.item()
    return expected, {name: value.item() for name, value in metrics.items()}


class Experts(reference.Oracle):
    """A job with both losses, whose two micro-batches need a first pass."""

    recipe = "gpt_sft"

    def __init__(self, folder):
        self.source = save_model(folder / "model")
        self.overrides = [
            f"model.restore_from_path={self.source}",
            *on_rows(write_jsonl(folder / "rows.jsonl", UNEVEN_ROWS)),
            f"model.moe_aux_loss_coeff={COEFF}",
            f"model.moe_z_loss_coeff={Z_COEFF}",
        ]

    def expected_step(self, dtype=torch.float64):
        return expected_step(self.source, UNEVEN_ROWS, dtype=dtype)[0]
