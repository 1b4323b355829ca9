"""XLM-R: RoBERTa's network, under other class names."""

from dataclasses import replace
from functools import partial

from isotron.convert.hf.architectures import roberta

FAMILY = replace(roberta.FAMILY, config=partial(roberta.config, prefix="XLMRoberta"))
