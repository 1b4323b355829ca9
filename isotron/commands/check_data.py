"""`isotron check-data`"""

import sys
from collections.abc import Sequence
from dataclasses import replace

from isotron.commands.console import configure_console, output
from isotron.commands.hydra_app import run_app
from isotron.configs.data import SPLITS
from isotron.configs.job import RECIPES, Job
from isotron.errors import IsotronError


def main(arguments: Sequence[str]) -> None:
    run_app("check-data", arguments, _check)


def _check(job: Job) -> None:
    configure_console()
    from isotron import models
    from isotron.commands.data_report import print_report
    from isotron.models.feed import Feed

    blueprint = getattr(models, RECIPES[job.recipe].model_class)._blueprint_class(job.values["model"])
    blueprint.data_context = replace(blueprint.data_context, problems_shown=sys.maxsize)
    if job.model.data.is_built_in:
        output.print("No data file is named, so this is the built-in data.\n")
    feed, problems = Feed(blueprint, job.trainer, lambda warning: None, lambda: 0), list[str]()
    for split in SPLITS:
        try:
            sets = feed.mixture(split).sets
            for sample_set in sets:
                print_report(split, sample_set, blueprint.tokenizer)
            if sets:  # With all that a run would refuse.
                _ = feed.training if split == "train" else feed.evaluation(split)
        except IsotronError as error:
            problems.append(str(error))
    if not problems and not any(feed.mixture(split).sets for split in SPLITS):
        problems.append(f"There is no data. Set {job.model.data.keys_for('train')}.")
    if problems:
        raise IsotronError("\n".join(dict.fromkeys(problems)))
