"""The settings of `generate`, under NeMo's names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from isotron.configs.section import Count, NonNegativeInt, Positive, Section, Share, as_mapping, parse_section, plain
from isotron.errors import raise_problems

# The names that NeMo's inference configs use.
_ALIASES = {"greedy": "use_greedy", "tokens_to_generate": "max_length", "min_tokens_to_generate": "min_length"}


@dataclass(frozen=True, kw_only=True)
class GenerationConfig(Section):
    max_length: NonNegativeInt | None = None
    """The limit on new tokens. By default, generation stops at an end token, the last position or a repeating loop."""
    min_length: NonNegativeInt = 0
    use_greedy: bool = True
    temperature: Positive = 1.0
    top_k: NonNegativeInt = 0
    top_p: Share = 1.0
    repetition_penalty: Positive = 1.0
    add_BOS: bool | None = None
    all_probs: bool = False
    compute_logprob: bool = False
    end_strings: tuple[str, ...] = ()
    seed: NonNegativeInt | None = None
    batch_size: Count = 16

    def problems(self) -> Iterator[str]:
        if self.max_length is not None and self.min_length > self.max_length:
            yield f"min_length ({self.min_length}) is above max_length ({self.max_length})."
        if self.use_greedy and (self.temperature, self.top_k, self.top_p) != (1, 0, 1):
            yield "temperature, top_k and top_p have no effect with use_greedy. Set it to false, or leave them out."
        if "" in self.end_strings:
            yield "end_strings has an empty string."


def parse_generation(*groups: Mapping[str, Any] | None) -> GenerationConfig:
    problems: list[str] = []
    values: dict[str, Any] = {}
    for group in groups:
        given = plain(group) if isinstance(group, Mapping) else as_mapping(group, "A group of settings", problems)
        values |= {_ALIASES.get(key, key): value for key, value in given.items() if value is not None}
    if values.get("top_p") == 0:  # In NeMo, 0 also switches top_p off.
        del values["top_p"]
    values.setdefault("use_greedy", not values.keys() & {"temperature", "top_k", "top_p"})
    if values.get("temperature") == 0:
        problems.append("In place of temperature 0, set use_greedy.")
    config = parse_section(GenerationConfig, values, "", problems)
    raise_problems("Cannot generate", [*problems, *config.problems()])
    return config
