"""An optimizer is one file and a registration: this one trains, resumes at another layout, and is planned for."""

from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file

import isotron
from isotron import IsotronError
from isotron.commands.plan.planner import make_plan
from isotron.configs.job import parse_job
from isotron.configs.model import OPTIMIZERS
from isotron.optim.base import Optimizer
from isotron.training.callbacks.probe import GradientProbe
from tests.support.ranks import PP2, TP2, run_cases
from tests.support.resuming import steps_kept
from tests.support.runs import UNEVEN_ROWS, logged, on_rows, train, write_jsonl


class DampedMomentum(Optimizer):
    """SGD with bias-corrected momentum. Matrices have a second state: their summed squares, which damp the update."""

    def state_names(self, weight, whole_shape):
        return ("velocity", "squares") if len(whole_shape) > 1 else ("velocity",)

    def update(self, weights, lr, weight_decay, step):
        beta = self.config.betas[0]
        for weight in weights:
            change = weight.state["velocity"].lerp_(weight.grad, 1 - beta) / (1 - beta**step)
            if "squares" in weight.state:
                change /= 1 + 100 * weight.state["squares"].addcmul_(weight.grad, weight.grad).sqrt()
            weight.value.mul_(1 - lr * weight_decay).sub_(change, alpha=lr)


def registered():
    return patch.dict(OPTIMIZERS, dict.fromkeys(["damped", "distributed_damped"], f"{__name__}:DampedMomentum"))


LR, DECAY, MAX_NORM, STEPS = 0.3, 0.1, 0.5, 4
SETTINGS = [
    "model.optim.name=damped",
    f"model.optim.lr={LR}",
    f"model.optim.weight_decay={DECAY}",
    "model.optim.sched=null",
    "model.num_layers=2",
    f"trainer.gradient_clip_val={MAX_NORM}",
    f"trainer.max_steps={STEPS}",
    "trainer.val_check_interval=2",
    "trainer.log_every_n_steps=1",
]


def run(folder, name, *overrides, callbacks=()):
    with registered():
        train("gpt_sft", folder / name, *SETTINGS, *on_rows(folder / "rows.jsonl", 3), *overrides, callbacks=callbacks)


def weights_in(folder):
    return load_file(Path(folder, "model_weights.safetensors"))


def assert_same_change(start, end, expected):
    assert end.keys() == expected.keys()
    for name in expected:
        assert (end[name] - expected[name]).norm() <= 1e-5 * (expected[name] - start[name]).norm() + 1e-6, name


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An uninterrupted run on one rank: its folder, and each step's gradient."""
    folder = tmp_path_factory.mktemp("damped")
    write_jsonl(folder / "rows.jsonl", UNEVEN_ROWS)

    class SaveStart(Callback):
        def on_train_start(self, trainer, model):
            model.save_to(folder / "start")

    probe = GradientProbe()
    run(folder, "whole", callbacks=[SaveStart(), probe])
    return folder, [step.gradient for step in probe.steps]


def test_its_updates_equal_plain_torch(whole):
    folder, gradients = whole
    start = weights_in(folder / "start")
    norms = [torch.cat([grad.flatten() for grad in step.values()]).double().norm() for step in gradients]
    assert len(norms) == STEPS
    assert max(norms) > MAX_NORM
    expected = {}
    for name, weight in start.items():
        weight = weight.double()
        grads = [step[name] * min(1, MAX_NORM / (norm + 1e-6)) for step, norm in zip(gradients, norms, strict=True)]
        for seen in (torch.stack(grads[: step + 1]).double() for step in range(STEPS)):
            shares = 0.9 ** torch.arange(len(seen), dtype=torch.float64).flip(0)
            change = torch.tensordot(shares / shares.sum(), seen, 1)
            if weight.dim() > 1:
                change = change / (1 + 100 * seen.norm(dim=0)) + DECAY * weight
            weight = weight - LR * change
        expected[name] = weight
    assert_same_change(start, weights_in(folder / "whole/model"), expected)


def test_it_resumes_at_another_layout(whole):
    folder, _ = whole
    layouts = {"sharded": ["model.optim.name=distributed_damped"], "tensor": [TP2], "pipeline": [PP2]}
    stop = "exp_manager.max_time_per_run=00:00:00:00"  # After one step.
    run(folder, "resumed", stop)
    assert steps_kept(folder / "resumed") == [1]
    cases = {name: partial(run, folder, "resumed", *layout, stop) for name, layout in layouts.items()}
    run_cases(2, cases)["pipeline"]
    run(folder, "resumed")
    assert logged(folder / "resumed", "grad_norm") == pytest.approx(logged(folder / "whole", "grad_norm"), rel=1e-5)
    assert_same_change(*(weights_in(folder / name) for name in ("start", "resumed/model", "whole/model")))


def test_plan_counts_its_state(whole):
    sizes = [weight.nbytes * min(weight.dim(), 2) for weight in weights_in(whole[0] / "start").values()]
    settings = [*SETTINGS, *on_rows(whole[0] / "rows.jsonl"), "model.make_vocab_size_divisible_by=1"]
    with registered():
        for name, ranks in (("damped", 1), ("distributed_damped", 2)):
            config = isotron.load_recipe("gpt_sft", [*settings, f"model.optim.name={name}", "trainer.devices=2"])
            plan = make_plan(parse_job(config, is_planned=True))
            assert plan.own.peak.parts["optimizer state"] == sum(sizes) // ranks


def test_a_name_that_is_not_registered_is_refused():
    with pytest.raises(IsotronError, match=r"model\.optim\.name is 'damped', but should be 'auto', 'fused_adam'"):
        parse_job(isotron.load_recipe("gpt_sft", SETTINGS))
