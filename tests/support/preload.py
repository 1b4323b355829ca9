"""Imports what the tests' ranks and commands need. The fork server loads it once, so that they all start at once."""

import gc

import pandas  # noqa: F401  (pyarrow imports it on first use)
import pyarrow.compute  # noqa: F401
import transformers

import isotron.commands.launch.preload  # noqa: F401
import tests.support.pools
import tests.support.ranks
import tests.support.recipes  # noqa: F401
from isotron.configs.job import RECIPES
from tests.support.composing import cache_parsing, load_recipe
from tests.support.shortcuts import take_shortcuts

cache_parsing()
take_shortcuts()
for kind in ("bert", "gpt2", "llama", "t5"):
    transformers.MODEL_MAPPING[transformers.CONFIG_MAPPING[kind]]
for recipe in RECIPES:
    load_recipe(recipe)
gc.freeze()  # Otherwise a fork's first collection would copy every page that holds an object.
