"""The keys of `validation_ds` and `test_ds` that ask for generated answers and their metrics."""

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
_OneOrMore = Annotated[tuple[str, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


@dataclass(frozen=True, kw_only=True)
class MetricConfig(Section):
    name: _OneOrMore = ("loss",)


@dataclass(frozen=True, kw_only=True)
class PredictionConfig(Section):
    metric: MetricConfig = MetricConfig()
    tokens_to_generate: Count | None = None
    write_predictions_to_file: bool = False
    output_file_path_prefix: str | None = None

    @property
    def metric_names(self) -> list[str]:
        """The metrics that need generated answers. The loss is always reported."""
        return [name for name in self.metric.name if name != "loss"]

    @property
    def generates(self) -> bool:
        return bool(self.metric_names) or self.write_predictions_to_file

    def max_new_tokens(self, label_tokens: int) -> int:
        """Return the token limit for one answer. The default depends only on that sample, so no split changes it."""
        return self.tokens_to_generate or 2 * label_tokens + _SPARE_TOKENS

    def main_values(self, logged: Collection[str], prefix: str = "val") -> dict[str, str]:
        """Map each metric's main name in `logged` to the metric. A function that returns a dict has several names."""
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
    """Return the prediction settings by split. A corpus has no answers, so it gets the defaults."""
    return {split: getattr(data, f"{split}_ds", PredictionConfig()) for split in ("validation", "test")}
