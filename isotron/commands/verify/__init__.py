"""`isotron verify` shows that a step's loss and gradient are the same however the batch is split."""

from collections.abc import Sequence

from isotron.commands.console import configure_console
from isotron.commands.hydra_app import run_app
from isotron.commands.launch.ranks import warm_up_for
from isotron.configs.job import Job


def main(arguments: Sequence[str]) -> None:
    run_app("verify", arguments, _verify)


def _verify(job: Job) -> None:
    warm_up_for(job.trainer.devices or 2)
    configure_console(for_trainer=True)
    from isotron.commands.verify.comparison import compare_splits

    compare_splits(job)
