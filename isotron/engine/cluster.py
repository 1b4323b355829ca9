"""The hardware and the launcher: which device, which precision, how many ranks, and who starts them."""

import os
from dataclasses import dataclass

import torch
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from isotron.configs.model import Layout
from isotron.configs.trainer import TrainerConfig
from isotron.errors import IsotronError

RENDEZVOUS_FILE = "ISOTRON_RENDEZVOUS_FILE"
"""Set for ranks that the `isotron` command starts. They find each other through that file, not a port."""


@dataclass(frozen=True)
class Cluster:
    accelerator: str
    dtype: torch.dtype
    devices: int
    num_nodes: int
    launcher: str | None
    """What has started the ranks, if anything has."""

    @classmethod
    def resolve(cls, config: TrainerConfig) -> "Cluster":
        accelerator = _accelerator(config.accelerator)
        launcher, devices, num_nodes = _launched_ranks() or (None, config.devices or 1, 1)
        for key, actual in (("devices", devices), ("num_nodes", num_nodes)):
            if (asked := getattr(config, key)) not in (None, actual):
                raise IsotronError(
                    f"trainer.{key} is {asked}, but {launcher} started {devices} ranks on each of {num_nodes} "
                    "nodes. Leave it null, or change the launch."
                    if launcher
                    else f"trainer.num_nodes is {asked}. Start a run on several nodes with torchrun or srun."
                )
        if accelerator == "cuda" and devices > torch.cuda.device_count():
            raise IsotronError(f"trainer.devices is {devices}, but {torch.cuda.device_count()} GPUs are visible.")
        precision = str(config.precision or ("bf16" if _has_bf16(accelerator) else 32)).partition("-")[0]
        dtype = {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}[precision]
        return cls(accelerator, dtype, devices, num_nodes, launcher)

    @property
    def world_size(self) -> int:
        return self.devices * self.num_nodes

    @property
    def must_start_ranks(self) -> bool:
        return self.launcher is None and self.world_size > 1

    @property
    def is_one_machine(self) -> bool:
        return self.num_nodes == 1 or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")

    def environment(self) -> ClusterEnvironment:
        if self.launcher == "Slurm":
            return _Slurm(auto_requeue=False)
        return TorchElasticEnvironment() if self.launcher == "torchrun" else LightningEnvironment()

    def misfit(self, layout: Layout) -> str | None:
        if self.world_size % layout.ranks_per_replica == 0:
            return None
        return (
            f"trainer.devices x trainer.num_nodes ({self.world_size}) must be a multiple of "
            "model.tensor_model_parallel_size x model.pipeline_model_parallel_size x model.context_parallel_size "
            f"({layout.ranks_per_replica})."
        )

    def share_cores(self) -> None:
        """Each rank would otherwise start a thread for every core."""
        if self.devices > 1 and "OMP_NUM_THREADS" not in os.environ:
            total = os.cpu_count() or 1
            allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
            has_own_cores = self.launcher == "Slurm" and allowed < total
            torch.set_num_threads(allowed if has_own_cores else max(allowed // self.devices, 1))


class _Slurm(SLURMEnvironment):
    """Lightning's insists on --ntasks-per-node. Here the sizes follow from whatever Slurm started."""

    @staticmethod
    def _validate_srun_variables() -> None:
        pass

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def _launched_ranks() -> tuple[str, int, int] | None:
    """The launcher, the ranks on each node, and the nodes."""
    environ = os.environ
    if RENDEZVOUS_FILE in environ or TorchElasticEnvironment.detect():
        local = int(environ["LOCAL_WORLD_SIZE"])
        return ("isotron" if RENDEZVOUS_FILE in environ else "torchrun", local, int(environ["WORLD_SIZE"]) // local)
    is_batch_script = environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in environ  # Without srun.
    if SLURMEnvironment.detect() and not is_batch_script and (tasks := int(environ["SLURM_NTASKS"])) > 1:
        nodes = int(environ.get("SLURM_NNODES", 1))
        if tasks % nodes:
            raise IsotronError(f"Slurm started {tasks} tasks on {nodes} nodes. Use --ntasks-per-node.")
        return "Slurm", tasks // nodes, nodes
    return None


def _accelerator(setting: str) -> str:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise IsotronError(f"trainer.accelerator is {setting}, but torch finds no GPU. Set trainer.accelerator=cpu.")
    return "cuda"


def _has_bf16(accelerator: str) -> bool:
    if accelerator == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
