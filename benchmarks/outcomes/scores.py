"""Held-out scores of a Hugging Face folder. They use no code of Isotron's, so both sides are judged alike."""

import random
from collections.abc import Iterable, Sequence
from functools import cache
from statistics import mean
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, logsigmoid

from benchmarks.outcomes.data import Rows

_HIDDEN_SHARE = 0.15
_SPAN_LENGTH = 3
_BETA = 0.1
_DRAWS = 2
"""The number of random maskings of each held-out text."""


def answer_loss(folder: str, rows: Rows, base: str) -> float:
    """Average each answer's mean loss, as `val_loss` does."""
    return mean(losses.mean().item() for losses in _answers(folder, _exchanges(rows), base))


def answer_token_loss(folder: str, rows: Rows, base: str) -> float:
    """Average over all answers' tokens, as TRL's objective does."""
    return _per_token(_answers(folder, _exchanges(rows), base))


def chat_loss(folder: str, rows: Rows, base: str) -> float:
    """Score each assistant's turn and its end marker, after the prompt that it would be generated from."""
    network, tokenizer = _open(transformers.AutoModelForCausalLM, folder, base)
    losses = []
    for row in rows:
        for number, turn in enumerate(row["messages"]):
            if turn["role"] == "assistant":
                prompt = tokenizer.apply_chat_template(
                    row["messages"][:number], add_generation_prompt=True, tokenize=False
                )
                losses.append(_continuation(network, *_exchange(tokenizer, prompt, turn["content"])))
    return _per_token(losses)


def text_loss(folder: str, rows: Rows, base: str) -> float:
    network, tokenizer = _open(transformers.AutoModelForCausalLM, folder, base)
    texts = (tokenizer.encode(row["text"]) for row in rows)
    return _per_token(_continuation(network, ids[:1], ids[1:]) for ids in texts)


def preference_loss(folder: str, rows: Rows, base: str) -> float:
    """DPO's loss against the base model. It is ln 2 before training."""
    pairs = tuple((row["prompt"], row["chosen"], row["rejected"]) for row in rows)
    return -logsigmoid(_BETA * (_margins(folder, pairs, base) - _margins(base, pairs, base))).mean().item()


def reward_accuracy(folder: str, rows: Rows, base: str) -> float:
    network, tokenizer = _open(transformers.AutoModelForSequenceClassification, folder, base)

    def reward(row: dict[str, str], side: str) -> float:
        prompt, answer = _exchange(tokenizer, row["prompt"], row[side])
        return network(torch.tensor([prompt + answer])).logits.item()

    return mean(reward(row, "chosen") > reward(row, "rejected") for row in rows)


def target_loss(folder: str, rows: Rows, base: str) -> float:
    network, tokenizer = _open(transformers.AutoModelForSeq2SeqLM, folder, base)
    return _per_token(_labelled(network, tokenizer(row["prompt"], text_target=row["completion"])) for row in rows)


def span_loss(folder: str, rows: Rows, base: str) -> float:
    network, tokenizer = _open(transformers.AutoModelForSeq2SeqLM, folder, base)
    rng = random.Random(1)
    texts = [tokenizer.encode(row["text"], add_special_tokens=False) for row in rows] * _DRAWS
    return _per_token(_labelled(network, corrupt_spans(ids, tokenizer, rng)) for ids in texts)


def masked_loss(folder: str, rows: Rows, base: str) -> float:
    network, tokenizer = _open(transformers.AutoModelForMaskedLM, folder, base)
    masking = transformers.DataCollatorForLanguageModeling(tokenizer)
    torch.manual_seed(1)  # The collator refuses a seed of its own in a worker process.
    batches = [masking([tokenizer(row["text"], truncation=True)]) for row in rows * _DRAWS]
    return _per_token(_labelled(network, {name: value[0].tolist() for name, value in each.items()}) for each in batches)


def accuracy(folder: str, rows: Rows, base: str) -> float:
    classifier = transformers.pipeline("text-classification", folder, dtype="float32", device="cpu")
    predictions = classifier([row["text"] for row in rows], batch_size=16)
    return mean(each["label"] == str(row["label"]) for each, row in zip(predictions, rows, strict=True))


def entity_f1(folder: str, rows: Rows, base: str) -> float:
    network, tokenizer = _open(transformers.AutoModelForTokenClassification, folder, base)
    hits = total = 0
    for row in rows:
        encoded = tokenizer(row["tokens"], is_split_into_words=True, return_tensors="pt")
        best = network(**encoded).logits[0].argmax(-1).tolist()
        tags = [network.config.id2label[best[encoded.word_to_tokens(i).start]] for i in range(len(row["tokens"]))]
        found, wanted = _entities(tags), _entities(row["tags"])
        hits += len(found & wanted)
        total += len(found) + len(wanted)
    return 2 * hits / total


def reciprocal_rank(folder: str, rows: Rows, base: str) -> float:
    from sentence_transformers import SentenceTransformer

    network = SentenceTransformer(folder, device="cpu").float()
    queries, documents = (network.encode([row[key] for row in rows]) for key in ("anchor", "positive"))
    scores = network.similarity(queries, documents)
    return (1 / (scores >= scores.diagonal()[:, None]).sum(1)).mean().item()


def corrupt_spans(ids: Sequence[int], tokenizer: Any, rng: random.Random) -> dict[str, list[int]]:
    """Hide 15% of the tokens in spans that average 3 tokens, as T5 was pretrained."""
    hidden = round(len(ids) * _HIDDEN_SHARE)
    spans = max(round(hidden / _SPAN_LENGTH), 1)

    def lengths(total: int) -> list[int]:
        cuts = [0, *sorted(rng.sample(range(1, total), spans - 1)), total]
        return [cuts[i + 1] - cuts[i] for i in range(spans)]

    source: list[int] = []
    target: list[int] = []
    start = 0
    for number, (kept, cut) in enumerate(zip(lengths(len(ids) - hidden), lengths(hidden), strict=True)):
        sentinel = tokenizer.convert_tokens_to_ids(f"<extra_id_{number}>")
        source += [*ids[start : start + kept], sentinel]
        target += [sentinel, *ids[start + kept : start + kept + cut]]
        start += kept + cut
    return {"input_ids": [*source, tokenizer.eos_token_id], "labels": [*target, tokenizer.eos_token_id]}


def _open(auto_class: Any, folder: str, base: str) -> tuple[Any, Any]:
    network = auto_class.from_pretrained(folder, dtype="float32").requires_grad_(False).eval()
    return network, transformers.AutoTokenizer.from_pretrained(base)


def _exchange(tokenizer: Any, prompt: str, answer: str) -> tuple[list[int], list[int]]:
    prompt_ids, answer_ids = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, answer))
    return prompt_ids, [*answer_ids, tokenizer.eos_token_id]


def _continuation(network: Any, prompt: list[int], answer: list[int]) -> Tensor:
    """Return the loss of each token of `answer`."""
    logits = network(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
    return cross_entropy(logits, torch.tensor(answer), reduction="none")


def _labelled(network: Any, sample: Any) -> Tensor:
    """Return the loss of each label."""
    inputs = {name: torch.tensor([values]) for name, values in sample.items()}
    labels = inputs["labels"][0]
    return cross_entropy(network(**inputs).logits[0], labels, reduction="none")[labels != -100]


def _per_token(losses: Iterable[Tensor]) -> float:
    return torch.cat(list(losses)).mean().item()


def _exchanges(rows: Rows) -> tuple[tuple[str, str], ...]:
    return tuple((row["prompt"], row["completion"]) for row in rows)


@cache
def _answers(folder: str, exchanges: tuple[tuple[str, str], ...], base: str) -> list[Tensor]:
    network, tokenizer = _open(transformers.AutoModelForCausalLM, folder, base)
    return [_continuation(network, *_exchange(tokenizer, *each)) for each in exchanges]


@cache
def _margins(folder: str, pairs: tuple[tuple[str, str, str], ...], base: str) -> Tensor:
    """Return by how much each chosen answer's log-probability exceeds the rejected one's."""
    network, tokenizer = _open(transformers.AutoModelForCausalLM, folder, base)
    losses = torch.tensor(
        [
            [_continuation(network, *_exchange(tokenizer, prompt, side)).sum() for side in sides]
            for prompt, *sides in pairs
        ]
    )
    return losses[:, 1] - losses[:, 0]


def _entities(tags: Sequence[str]) -> set[tuple[int, int]]:
    """Return the first and last word of each entity. There is one type of entity."""
    spans: list[tuple[int, int]] = []
    for i, tag in enumerate(tags):
        if tag.startswith("I") and spans and spans[-1][1] == i - 1:
            spans[-1] = (spans[-1][0], i)
        elif tag != "O":
            spans.append((i, i))
    return set(spans)
