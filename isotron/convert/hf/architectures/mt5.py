"""mT5: a T5 that never scales its decoder's output."""

from dataclasses import replace

from isotron.convert.hf.architectures import t5
from isotron.convert.hf.tables import ConfigRule, fixed_keys, joined

_CLASS = ConfigRule(write=lambda ours: {"architectures": ["MT5ForConditionalGeneration"]})
FAMILY = replace(t5.FAMILY, config_rule=joined(t5.UNSCALED, fixed_keys(model_type="mt5"), _CLASS))
