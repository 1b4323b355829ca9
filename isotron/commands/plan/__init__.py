"""`isotron plan`: estimates a job's memory and time, and proposes layouts."""

from collections.abc import Sequence
from functools import partial

from isotron.commands.console import configure_console
from isotron.commands.hydra_app import job_overrides, run_app
from isotron.commands.hydra_arguments import read_arguments
from isotron.configs.job import Job
from isotron.configs.overrides import allow_unknown_key
from isotron.errors import IsotronError


def main(arguments: Sequence[str]) -> None:
    options = read_arguments(arguments).option_words()
    run_app("plan", arguments, partial(_plan, [each for each in options if each != "--multirun"]))


def _plan(options: list[str], job: Job) -> None:
    if job.split != "validation":
        raise IsotronError("split chooses what `isotron validate` scores. Training has no use for it.")
    configure_console()
    from isotron.commands.plan.planner import make_plan
    from isotron.commands.plan.report import print_plan, refusal, write_plan

    plan = make_plan(job)
    print_plan(plan, [*options, *_training_overrides()])
    if job.plan_file:
        write_plan(plan, job.plan_file)
    if plan.is_refused:
        raise IsotronError(refusal(plan))


def _training_overrides() -> list[str]:
    """List this job's overrides, as `isotron train` takes them. In a sweep, each has this job's own value."""
    overrides = [each for each in job_overrides() if _key(each) != "plan_file"]
    return [each[2:] if allow_unknown_key(each[2:]) == each else each for each in overrides]


def _key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")
