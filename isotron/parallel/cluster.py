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

from isotron.configs.layout import Layout
from isotron.configs.trainer import TrainerConfig
from isotron.errors import IsotronError
from isotron.parallel import slurm

RENDEZVOUS_FILE = "ISOTRON_RENDEZVOUS_FILE"
"""The variable that names the file where ranks that the `isotron` command starts meet. They need no port."""


@dataclass(frozen=True)
class Cluster:
    accelerator: str
    dtype: torch.dtype
    devices: int
    """The number of devices that a rank can see on its node."""
    num_nodes: int
    launcher: str | None
    """The program that has started the ranks, if any."""
    bound_ranks: int | None = None
    """The ranks on each node, if Slurm shows each of them only its own GPU. `devices` is then 1."""

    @classmethod
    def resolve(cls, config: TrainerConfig) -> "Cluster":
        """Describe the hardware and the launch that this process is in, and check the config against them."""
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
        dtype = _dtype(config.precision or ("bf16" if _has_bf16(accelerator) else 32))
        if accelerator == "cpu" or devices <= torch.cuda.device_count():
            return cls(accelerator, dtype, devices, num_nodes, launcher)
        if launcher == "Slurm" and slurm.has_gpu_for_each(devices):
            return cls(accelerator, dtype, 1, num_nodes, launcher, bound_ranks=devices)
        raise IsotronError(f"trainer.devices is {devices}, but {torch.cuda.device_count()} GPUs are visible.")

    @classmethod
    def described(cls, config: TrainerConfig) -> "Cluster":
        """Describe the cluster that the config asks for, even if it is not here. Assume that absent GPUs have bf16."""
        is_absent = config.accelerator in ("gpu", "cuda") and not torch.cuda.is_available()
        accelerator = "cuda" if is_absent else _accelerator(config.accelerator)
        dtype = _dtype(config.precision or ("bf16" if is_absent or _has_bf16(accelerator) else 32))
        _, devices, num_nodes = _launched_ranks() or (None, 1, 1)
        return cls(accelerator, dtype, config.devices or devices, config.num_nodes or num_nodes, None)

    @property
    def ranks_per_node(self) -> int:
        return self.bound_ranks or self.devices

    @property
    def world_size(self) -> int:
        return self.ranks_per_node * self.num_nodes

    @property
    def rank_devices(self) -> list[torch.device] | None:
        """The device of each rank on a node if Slurm binds them. Lightning would wrongly number the GPUs by rank."""
        return [torch.device("cuda", 0)] * self.bound_ranks if self.bound_ranks else None

    @property
    def must_start_ranks(self) -> bool:
        return self.launcher is None and self.world_size > 1

    @property
    def is_one_machine(self) -> bool:
        return self.num_nodes == 1 or os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost")

    def data_ranks(self, layout: Layout) -> int:
        return self.world_size // layout.ranks_per_replica

    def replicas(self, layout: Layout) -> int:
        """Count the ranks that hold the same weights: the data and the context ranks."""
        return self.data_ranks(layout) * layout.context_parallel_size

    def environment(self) -> ClusterEnvironment:
        if self.launcher == "Slurm":
            return _Slurm(auto_requeue=False)
        return TorchElasticEnvironment() if self.launcher == "torchrun" else LightningEnvironment()

    def fit_problem(self, layout: Layout) -> str | None:
        for key in ("context_parallel_size", "expert_model_parallel_size"):
            size = layout.tensor_model_parallel_size * layout.pipeline_model_parallel_size * getattr(layout, key)
            if self.world_size % size:
                return (
                    f"trainer.devices x trainer.num_nodes ({self.world_size}) must be a multiple of "
                    f"model.tensor_model_parallel_size x model.pipeline_model_parallel_size x model.{key} ({size})."
                )
        return None

    def share_cores(self) -> None:
        """Divide a node's cores among its ranks. Each would otherwise start a thread for every core."""
        if self.ranks_per_node > 1 and "OMP_NUM_THREADS" not in os.environ:
            total = os.cpu_count() or 1
            allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
            has_own_cores = self.launcher == "Slurm" and allowed < total
            torch.set_num_threads(allowed if has_own_cores else max(allowed // self.ranks_per_node, 1))


class _Slurm(SLURMEnvironment):
    """Lightning's Slurm environment without its demand for --ntasks-per-node. Any launch gives the sizes."""

    @staticmethod
    def _validate_srun_used() -> None:
        pass

    @staticmethod
    def _validate_srun_variables() -> None:
        pass

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass


def _launched_ranks() -> tuple[str, int, int] | None:
    """Return the launcher, the ranks on each node and the number of nodes, if a launcher started this process."""
    environ = os.environ
    if RENDEZVOUS_FILE in environ or TorchElasticEnvironment.detect():
        local = int(environ["LOCAL_WORLD_SIZE"])
        return ("isotron" if RENDEZVOUS_FILE in environ else "torchrun", local, int(environ["WORLD_SIZE"]) // local)
    sizes = slurm.launched_tasks()
    return None if sizes is None else ("Slurm", *sizes)


def _accelerator(setting: str) -> str:
    if setting == "cpu" or (setting == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if not torch.cuda.is_available():
        raise IsotronError(f"trainer.accelerator is {setting}, but torch finds no GPU. Set trainer.accelerator=cpu.")
    return "cuda"


def _dtype(precision: int | str) -> torch.dtype:
    return {"32": torch.float32, "bf16": torch.bfloat16, "16": torch.float16}[str(precision).partition("-")[0]]


def _has_bf16(accelerator: str) -> bool:
    if accelerator == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
