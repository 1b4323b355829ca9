"""`isotron check-data` shows what a job would supervise, and lists every bad record."""

import sys
from collections.abc import Sequence

from isotron.commands.console import configure_console, output
from isotron.commands.hydra_app import run_app
from isotron.configs.data import SPLITS
from isotron.configs.job import Job
from isotron.errors import IsotronError


def main(arguments: Sequence[str]) -> None:
    run_app("check-data", arguments, _check)


def _check(job: Job) -> None:
    configure_console()
    from isotron.commands.check_data.report import print_report, print_sharing
    from isotron.data.records.dataset import BadFilesError
    from isotron.runs.data_module import DataModule
    from isotron.specs.kinds import job_spec

    spec = job_spec(job, problems_shown=sys.maxsize)
    if job.model.data.is_built_in:
        output.print("No data file is named, so this is the built-in data.\n")
    data = DataModule(spec, job.trainer, lambda warning: None, lambda: 0)
    problems: list[str] = []
    for split in SPLITS:
        try:
            datasets = data.mixture(split).datasets
            for dataset in datasets:
                print_report(split, dataset, spec.tokenizer)
            if datasets:  # Building the loader runs the checks that a run would.
                loader = data.training if split == "train" else data.evaluation(split)
                if loader is not None:
                    print_sharing(split, loader, job, spec)
        except IsotronError as error:
            problems.append(str(error))
            for dataset in error.good if isinstance(error, BadFilesError) else ():
                print_report(split, dataset, spec.tokenizer)
    if not problems and not any(data.mixture(split).datasets for split in SPLITS):
        problems.append(f"There is no data. Set {job.model.data.keys_for('train')}.")
    if problems:
        raise IsotronError("\n".join(dict.fromkeys(problems)))
