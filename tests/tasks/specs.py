"""Builds a job's spec without a model or a trainer, for tests of how data is read."""

from isotron.configs.job import parse_job
from isotron.specs.kinds import job_spec
from tests.support.composing import load_recipe
from tests.support.runs import QUIET


def bare_spec(recipe, *overrides):
    return job_spec(parse_job(load_recipe(recipe, [*QUIET, *overrides])))
