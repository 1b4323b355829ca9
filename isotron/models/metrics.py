"""The numbers that a run reports. Sums are pooled first and divided once."""

import time
from collections import Counter, defaultdict
from collections.abc import Mapping

from isotron.data.batches import GlobalBatch
from isotron.data.samples import LANGUAGE_MODELLING
from isotron.engine.ledger import Totals


def training_losses(totals: Mapping[str, Totals], by_term: bool) -> dict[str, float]:
    metrics = {"reduced_train_loss": sum(term.loss for term in totals.values())}
    if by_term:
        metrics |= {f"reduced_{name}_train_loss": term.loss for name, term in totals.items()}
        metrics |= {f"train_{name}_accuracy": term.correct / max(term.tokens, 1) for name, term in totals.items()}
    own = {
        f"train_{name}": total / count for name, (total, count) in totals[LANGUAGE_MODELLING].metrics.items() if count
    }
    return own | metrics


class Throughput:
    """Real tokens per second of training, since the last logged step."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._tokens, self._seconds = 0, 0.0
        self.resume()

    def resume(self) -> None:
        """Leave out the time since the last step, which went to validation or a checkpoint."""
        self._since = time.perf_counter()

    def add_step(self, tokens: int) -> float:
        self._tokens += tokens
        self._seconds += time.perf_counter() - self._since
        self.resume()
        return self._tokens / self._seconds


class EvaluationTally:
    def __init__(self, prefix: str, dropped: Mapping[str, int], by_term: bool, predicts_tokens: bool) -> None:
        self._prefix, self._dropped, self._by_term, self._predicts_tokens = prefix, dropped, by_term, predicts_tokens
        self._sums: dict[str, dict[str, defaultdict[str, float]]] = {name: {} for name in dropped}

    def add(self, batch: GlobalBatch, totals: Mapping[str, Totals]) -> None:
        for name, term in batch.terms.items():
            valid = int((term.supervised > 0).sum())
            # The batch's loss is a mean, which its divisor turns back into a sum.
            amounts = {key: getattr(totals[name], key) for key in ("token_loss_sum", "tokens", "correct")} | {
                "loss": totals[name].loss * term.divisor,
                "divisor": term.divisor,
                "samples": valid,
                "masked_samples": len(batch.samples) - valid,
            }
            for metric, (total, count) in totals[name].metrics.items():
                amounts |= {f"total of {metric}": total, f"count of {metric}": count}
            sums = self._sums[batch.set_name].setdefault(name, defaultdict(float))
            for key, amount in amounts.items():
                sums[key] += amount

    def metrics(self) -> dict[str, float]:
        """All sets together and, if there are several, each under its own name too."""
        metrics = self._pooled(list(self._sums))
        if len(self._sums) > 1:
            for name in self._sums:
                metrics |= {f"{key}_{name}": value for key, value in self._pooled([name]).items()}
        return metrics

    def _pooled(self, set_names: list[str]) -> dict[str, float]:
        terms: dict[str, Counter[str]] = defaultdict(Counter)
        for set_name in set_names:
            for name, own in self._sums[set_name].items():
                terms[name].update(own)
        losses = {name: sums["loss"] / max(sums["divisor"], 1) for name, sums in terms.items()}
        main = terms[LANGUAGE_MODELLING]
        counted = [
            key.removeprefix("count of ") for key, count in main.items() if key.startswith("count of ") and count
        ]
        metrics = {
            **{name: main[f"total of {name}"] / main[f"count of {name}"] for name in counted},
            "loss": sum(losses.values()),
            "token_loss": main["token_loss_sum"] / max(main["tokens"], 1),
            **{count: int(main[count]) for count in ("samples", "tokens", "masked_samples")},
            "dropped_samples": sum(self._dropped[name] for name in set_names),
        }
        if not self._predicts_tokens:
            del metrics["token_loss"]
        for name, sums in terms.items() if self._by_term else ():
            metrics |= {f"{name}_loss": losses[name], f"{name}_accuracy": sums["correct"] / max(sums["tokens"], 1)}
        return {f"{self._prefix}_{name}": value for name, value in metrics.items()}
