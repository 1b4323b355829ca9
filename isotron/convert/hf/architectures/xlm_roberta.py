"""XLM-R: RoBERTa's network, under other class names."""

from isotron.convert.hf.architectures import roberta
from isotron.convert.hf.architectures.shared import bert_like

FAMILY = bert_like.family("XLMRoberta", roberta.MODULES, roberta.KEYS)
