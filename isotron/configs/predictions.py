"""The keys of `validation_ds` and `test_ds` that ask for generated answers, and for metrics of them."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator

from isotron.configs.section import Count, Section
from isotron.errors import did_you_mean

BUILT_IN_METRICS = {
    "exact_string_match": ("exact_string_match",),
    "rouge": ("rouge", "rouge2", "rougeL"),
    "token_f1": ("token_f1",),
}
"""Maps each built-in metric to the names of the values that it logs."""
_SPARE_TOKENS = 128


@dataclass(frozen=True, kw_only=True)
class MetricConfig(Section):
    name: Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = (
        "loss",
    )


@dataclass(frozen=True, kw_only=True)
class PredictionConfig(Section):
    metric: MetricConfig = MetricConfig()
    tokens_to_generate: Count | None = None
    write_predictions_to_file: bool = False
    output_file_path_prefix: str | None = None

    @property
    def metric_names(self) -> list[str]:
        """Those that need answers. The loss is always reported."""
        return [name for name in self.metric.name if name != "loss"]

    @property
    def generates(self) -> bool:
        return bool(self.metric_names) or self.write_predictions_to_file

    def max_new_tokens(self, label_tokens: int) -> int:
        """The limit for one sample's answer. The default follows that sample alone, so no split can change it."""
        return self.tokens_to_generate or 2 * label_tokens + _SPARE_TOKENS

    def main_values(self, logged: Collection[str], prefix: str = "val") -> dict[str, str]:
        """Each metric's main value among `logged`, and the metric. Of a function that gives a dict, all its values."""
        found: dict[str, str] = {}
        for metric in self.metric_names:
            name = f"{prefix}_{metric.rpartition('.')[2]}"
            names = [name] if name in logged else [each for each in logged if each.startswith(f"{name}_")]
            found |= dict.fromkeys(names, metric)
        return found

    def idle_keys(self, prefix: str) -> Iterator[str]:
        if self.tokens_to_generate is not None and not self.generates:
            yield f"{prefix}.tokens_to_generate"
        if self.output_file_path_prefix is not None and not self.write_predictions_to_file:
            yield f"{prefix}.output_file_path_prefix"

    def metric_problems(self, prefix: str) -> Iterator[str]:
        for name in self.metric_names:
            is_function = "." in name and all(part.isidentifier() for part in name.split("."))
            is_function &= ".__main__" not in name  # Importing a package's __main__ would run its program.
            if name not in BUILT_IN_METRICS and not is_function:
                yield (
                    f"{prefix}.metric.name is {name!r}, but should be loss, {', '.join(BUILT_IN_METRICS)}, "
                    f"or a function of yours as module.function.{did_you_mean(name, BUILT_IN_METRICS)}"
                )


def prediction_configs(data: object) -> dict[str, PredictionConfig]:
    """By split. A corpus has no answers, and so none of these keys."""
    return {split: getattr(data, f"{split}_ds", PredictionConfig()) for split in ("validation", "test")}
