"""What CUDA must be told before it starts. This module imports nothing that could start it."""

import os

from isotron.configs.job import Job


def configure_cuda(job: Job) -> None:
    """With one queue, kernels start in the order in which they were launched.

    Tensor and context parallelism rely on that to start an exchange ahead of the product that hides it.
    """
    is_split = job.model.tensor_model_parallel_size > 1 or job.model.context_parallel_size > 1
    if is_split and job.trainer.accelerator != "cpu":
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
