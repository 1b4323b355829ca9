"""Training on the pretend GPU."""

from contextlib import nullcontext
from dataclasses import dataclass

from lightning.pytorch import Callback

from isotron.data.batching.loaders import TrainingLoader
from isotron.nn.layers import Backend
from isotron.training.callbacks.probe import GradientProbe, StepResult
from tests.support import pretend_kernels, pretend_triton
from tests.support.pretend_gpu import pretend_gpu
from tests.support.pretend_transformer_engine import pretend_transformer_engine
from tests.support.runs import bare_model

GPU, BF16 = "trainer.accelerator=gpu", "trainer.precision=bf16"
KERNELS_OWN_DRAW = ["model.hidden_dropout=0.1", "model.attention_dropout=0.1", "model.exact_attention_dropout=false"]
MOST_WAITS = 2


class StepWatcher(Callback):
    """Notes what the last step did, from the end of the one before it, and so with the loop's own work."""

    def __init__(self, record):
        self._record, self.waits, self.flash_calls, self.tiled_calls = record, None, None, None

    def on_train_batch_end(self, *args):
        self.waits, self._record.waits = self._record.waits, []
        self.flash_calls, self.tiled_calls = attention_calls()


def attention_calls():
    """Count the forward passes of flash attention and of our tiled kernel, since the last count."""
    counts = len(pretend_kernels.calls), sum(each.kernel == "forward_kernel" for each in pretend_triton.launches)
    pretend_kernels.calls.clear()
    pretend_triton.launches.clear()
    return counts


class RealAttentionKernels(Callback):
    """Has the interpreter run our attention kernels in the second step, which is the one that tests look at."""

    def on_train_batch_end(self, *args):
        pretend_triton.stand_ins.clear()


@dataclass
class Outcome:
    step: StepResult
    faults: list
    waits: list
    flash_calls: int
    tiled_calls: int
    backend: Backend
    metrics: dict
    engine_calls: dict
    overlaps: tuple

    def check_clean(self):
        assert not self.faults
        waits = [place for place in self.waits if place not in self.expert_waits]
        assert 0 < len(waits) <= MOST_WAITS, waits

    @property
    def expert_waits(self):
        """The waits for the experts' counts of tokens: to size an exchange, or to loop over the experts."""
        return [place for place in self.waits if place.startswith(("nn/dispatch.py", "nn/cpu_kernels.py"))]


def second_step(recipe, *overrides, transformer_engine=False, callbacks=(), **options):
    """The first step has start-up work in it, and overlaps nothing. The second gets its weights and its batch."""
    with (
        pretend_gpu(**options) as record,
        pretend_transformer_engine() if transformer_engine else nullcontext() as calls,
    ):
        watcher, probe = StepWatcher(record), QuietProbe(record)
        settings = [GPU, "trainer.max_steps=2", "model.optim.lr=0", "trainer.limit_val_batches=0", *overrides]
        model = bare_model(recipe, *settings, callbacks=[*callbacks, watcher, probe])
        loader = model._runtime.data.training
        loader.batch = lambda step: TrainingLoader.batch(loader, 0)
        model.trainer.fit(model)
        options = model._runtime.engine.with_gradient_buffers()[0].ddp_config
        metrics, backend = model._run.metrics.latest, model._runtime.engine.backend
    return Outcome(
        probe.steps[-1],
        record.faults,
        watcher.waits,
        watcher.flash_calls,
        watcher.tiled_calls,
        backend,
        metrics,
        dict(calls or {}),
        (options.overlap_grad_reduce, options.overlap_param_gather),
    )


class QuietProbe(GradientProbe):
    """A probe whose own waits are not counted as the step's."""

    def __init__(self, record):
        super().__init__()
        self._record = record

    def on_before_optimizer_step(self, *args):
        waits = list(self._record.waits)
        super().on_before_optimizer_step(*args)
        self._record.waits = waits
