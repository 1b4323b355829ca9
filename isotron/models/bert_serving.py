"""Computes a BERT's labels, tags and embeddings. Texts are tokenized as they were in training."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import BertHead
from isotron.configs.architecture.bert import DOCUMENT_PROMPTS, QUERY_PROMPT
from isotron.data.batching.global_batch import GlobalBatch
from isotron.data.batching.micro_batches import MicroBatch
from isotron.data.batching.splitter import Splitter
from isotron.data.records.record import errors_at
from isotron.data.records.spans import split_words
from isotron.data.records.texts import TextFormatter, text_piece
from isotron.data.samples import Sample
from isotron.data.text.piece import Piece
from isotron.errors import IsotronError, first_few
from isotron.losses.contrastive import pooled
from isotron.specs.inputs import require_list
from isotron.tasks.classify import ONE_LABEL, REGRESSION, problem_type_of
from isotron.tasks.tag import TagFormatter, word_pieces
from isotron.tasks.text_task import TextTask
from isotron.training.runtime import Runtime

_TOKENS_AT_ONCE = {"cpu": 2**10, "cuda": 2**14}
"""A CPU is fastest while the activations fit in its cache. A GPU needs more work to hide the cost of its launches."""
_LENGTH_MULTIPLE = 32
"""oneDNN compiles and keeps kernels for each length of row, so few lengths save both time and memory."""


class Framed(NamedTuple):
    """One text or a pair, between the tokenizer's special tokens."""

    sample: Sample
    is_truncated: bool


class Words(NamedTuple):
    """A text to tag, in as many samples as it needs to fit the model."""

    words: list[dict[str, Any]]
    samples: list[Sample]
    starts: list[list[int]]
    """The position of each word's first token, for each sample."""


def classify(runtime: Runtime, texts: Iterable[str], text_pairs: Iterable[str] | None) -> list[dict[str, Any]]:
    formatter = _formatter(runtime, "classify")
    columns = [require_list(texts, "texts")]
    if text_pairs is not None:
        columns.append(require_list(text_pairs, "text_pairs"))
        if len(columns[0]) != len(columns[1]):
            raise IsotronError(f"There are {len(columns[0])} texts and {len(columns[1])} text_pairs.")

    def tokenized(row: Sequence[Any]) -> list[Piece]:
        return formatter.tokenized(
            [text_piece(text, what) for text, what in zip(row, ("it", "its pair"), strict=False)]
        )

    return classified(runtime, _framed_all(formatter, list(zip(*columns, strict=True)), tokenized))


def classified(runtime: Runtime, samples: Sequence[Sample]) -> list[dict[str, Any]]:
    head = runtime.spec.architecture.head
    logits = _head_logits(runtime, samples, [[0]] * len(samples))
    return [_classified(head, row) | _cross_encoder_score(head, row) for (row,) in logits]


def _cross_encoder_score(head: BertHead, logits: Tensor) -> dict[str, Any]:
    """Compute a reranker's score, as `CrossEncoder.predict` does."""
    if len(logits) > 1 and head.activation is None:
        return {}
    name = head.activation or head.usual_activation
    scores = logits.softmax(0) if name == "Softmax" else getattr(torch.nn, name)()(logits)
    return {"score": scores.squeeze(0).tolist()}


def _classified(head: BertHead, logits: Tensor) -> dict[str, Any]:
    problem_type = problem_type_of(head)
    if problem_type == REGRESSION:
        return {"label": logits.squeeze(0).tolist(), "logits": logits.tolist()}
    probs = logits.softmax(0) if problem_type == ONE_LABEL else logits.sigmoid()
    by_label = dict(zip(head.labels, probs.tolist(), strict=True))
    likely = [name for name, prob in by_label.items() if prob > 0.5]
    label = head.labels[int(logits.argmax())] if problem_type == ONE_LABEL else likely
    return {"label": label, "probabilities": by_label, "logits": logits.tolist()}


def tag(runtime: Runtime, texts: Iterable[str | Sequence[str]]) -> list[list[dict[str, Any]]]:
    """Tag every word. A text that is too long for the model is read in parts."""
    formatter = _formatter(runtime, "tag")
    texts_in_words = []
    for number, text in enumerate(require_list(texts, "texts")):
        with errors_at(origin := f"Text {number}"):
            texts_in_words.append(in_words(formatter, origin, text, "it"))
    return tagged(runtime, texts_in_words)


def in_words(formatter: TagFormatter, origin: str, text: Any, what: str) -> Words:
    """Tokenize a text or a list of words. `what` names it in errors."""
    words = _words(text, what)
    parts = list(formatter.parts(formatter.tokenized(word_pieces([each["word"] for each in words], what))))
    samples = [_sample(formatter, origin, tokens, None) for tokens, _ in parts]
    return Words(words, samples, [starts for _, starts in parts])


def tagged(runtime: Runtime, texts: Sequence[Words]) -> list[list[dict[str, Any]]]:
    labels = runtime.spec.architecture.head.labels
    samples = [sample for text in texts for sample in text.samples]
    starts = [each for text in texts for each in text.starts]
    by_sample = _head_logits(runtime, samples, starts, lambda logits: torch.stack(logits.softmax(1).max(1), 1))
    best = ({"tag": labels[int(output)], "probability": prob} for rows in by_sample for prob, output in rows.tolist())
    return [[word | next(best) for word in text.words] for text in texts]


def _words(text: Any, what: str) -> list[dict[str, Any]]:
    if isinstance(text, list | tuple):
        return [{"word": word} for word in text]
    words = split_words(text_piece(text, what).text)
    return [{"word": word, "start": start, "end": end} for word, start, end in words]


def chosen_prompt(head: BertHead, prompt_name: str | None, prompt: str | None) -> str:
    """Choose as `SentenceTransformer.encode` does: the prompt, or the one of that name, or the model's default."""
    if prompt is not None and prompt_name is not None:
        raise IsotronError("Give either a prompt or a prompt_name, and not both.")
    if not isinstance(prompt, str | None):
        raise IsotronError(f"prompt is {prompt!r}, but should be one text.")
    if prompt_name is None:
        return head.default_prompt if prompt is None else prompt
    prompts = {QUERY_PROMPT: "", DOCUMENT_PROMPTS[0]: ""} | head.prompts
    if prompt_name not in prompts:
        raise IsotronError(f"The model has no prompt named {prompt_name!r}. It has {first_few(list(prompts), 10)}.")
    return prompts[prompt_name]


def embed(runtime: Runtime, texts: Iterable[str], pooling: str | None, prompt: str) -> Tensor:
    formatter = _formatter(runtime, "embed")
    unpooled = formatter.unpooled_tokens(prompt)
    samples = _framed_all(
        formatter, require_list(texts, "texts"), lambda text: formatter.tokenized_with_prompt(text, prompt)
    )
    return embedded(runtime, samples, [unpooled] * len(samples), pooling)


def embedded(runtime: Runtime, samples: Sequence[Sample], unpooled: Sequence[int], pooling: str | None) -> Tensor:
    """Pool each sample's hidden states, without the number of leading tokens that `unpooled` gives for it."""
    architecture = runtime.spec.architecture
    by_sample = zip(hidden_states(runtime, samples), unpooled, strict=True)
    states = (hidden[min(skipped, len(hidden) - 1) :] for hidden, skipped in by_sample)
    vectors = pooled_each(states, pooling or architecture.head.pooling, architecture.hidden_size)
    return torch.nn.functional.normalize(vectors, dim=1) if architecture.head.normalize else vectors


def filled_masks(runtime: Runtime, samples: Sequence[Sample], top_k: int) -> list[list[list[dict[str, Any]]]]:
    """Return the `top_k` likeliest tokens for each mask of each sample."""
    backend = runtime.spec.tokenizer.backend

    def candidates(ids: list[int], probabilities: list[float]) -> list[dict[str, Any]]:
        return [
            {"token": backend.decode([token_id]), "token_id": token_id, "probability": probability}
            for token_id, probability in zip(ids, probabilities, strict=True)
        ]

    results = []
    with runtime.engine.inference() as network:
        for hidden, sample in zip(hidden_states(runtime, samples), samples, strict=True):
            best = network.word_logits(hidden[sample.tokens == backend.mask_token_id]).float().softmax(1).topk(top_k)
            results.append(list(map(candidates, best.indices.tolist(), best.values.tolist())))
    return results


def pooled_each(states: Iterable[Tensor], pooling: str, size: int) -> Tensor:
    rows = [
        pooled(hidden.float(), torch.tensor([len(hidden)], device=hidden.device), pooling).to(hidden.dtype)
        for hidden in states
    ]
    return torch.cat(rows) if rows else torch.zeros(0, size)


def hidden_states(runtime: Runtime, samples: Sequence[Sample]) -> Iterator[Tensor]:
    """Yield each sample's last hidden states, `[tokens, hidden]`."""
    engine = runtime.engine
    for batch, packed in _batches(samples, engine.device):
        with engine.inference() as network:
            hidden = network.hidden_states(packed)[0]
        lengths = [sample.num_tokens for sample in batch]
        yield from hidden[: sum(lengths)].split(lengths)


def _head_logits(
    runtime: Runtime,
    samples: Sequence[Sample],
    positions: Sequence[list[int]],
    reduce: Callable[[Tensor], Tensor] = lambda logits: logits,
) -> list[Tensor]:
    """Compute each sample's `[positions, labels]`, and return what `reduce` keeps of them, on the host."""
    engine = runtime.engine
    results: list[Tensor] = []
    for batch, packed in _batches(samples, engine.device):
        own = positions[len(results) : len(results) + len(batch)]
        counts = list(map(len, own))
        starts = np.cumsum([0, *(sample.num_tokens for sample in batch[:-1])])
        index = torch.from_numpy(np.concatenate(own) + starts.repeat(counts))
        with engine.inference() as network:
            logits = network.head_logits(packed, index)
        results += reduce(logits).cpu().split(counts)
    return results


def _batches(samples: Sequence[Sample], device: torch.device) -> Iterator[tuple[list[Sample], MicroBatch]]:
    """Pack the samples in their order. Packing needs no padding between them, so sorting would save nothing."""
    limit = _TOKENS_AT_ONCE["cpu" if device.type == "cpu" else "cuda"]
    groups: list[list[Sample]] = []
    room = 0
    for sample in samples:
        if sample.num_tokens > room:
            groups.append([])
            room = limit
        groups[-1].append(sample)
        room -= sample.num_tokens
    for group in groups:
        splitter = Splitter(micro_batch_size=len(group), packed=True, length_multiple=_LENGTH_MULTIPLE)
        yield group, splitter.collate(GlobalBatch(group, {}), range(len(group))).to(device)


def _formatter(runtime: Runtime, name: str) -> Any:
    task = runtime.spec.task
    if not isinstance(task, TextTask) or task.name != name:
        raise IsotronError(f"This model has no head to {name} with. The recipe bert_{name} trains one.")
    return task.serving_formatter(runtime.spec.data_context)


def framed(formatter: TextFormatter, origin: str, texts: Sequence[Piece]) -> Framed:
    """Make a sample of one or two tokenized texts."""
    kept, excess = formatter.truncated(texts)
    types = formatter.token_types([len(ids) for ids in kept])
    return Framed(_sample(formatter, origin, formatter.frames[len(kept)].around(kept), types), excess > 0)


def _framed_all(formatter: TextFormatter, rows: Sequence[Any], tokenized: Callable[[Any], list[Piece]]) -> list[Sample]:
    """Make a sample of each row, which `tokenized` turns into one text or two."""
    samples = []
    too_long = []
    for number, row in enumerate(rows):
        origin = f"Text {number}"
        with errors_at(origin):
            sample, is_truncated = framed(formatter, origin, tokenized(row))
        too_long += [origin] if is_truncated else []
        samples.append(sample)
    if too_long:
        logging.getLogger("isotron").warning(
            f"{len(too_long):,} of {len(rows):,} texts were truncated to {formatter.max_length} tokens "
            f"({first_few(too_long)})."
        )
    return samples


def _sample(formatter: TextFormatter, origin: str, tokens: Sequence[int], types: np.ndarray | None) -> Sample:
    formatter.context.require_in_vocabulary(0, max(tokens), origin)
    return Sample(origin=origin, tokens=np.array(tokens), labels={}, token_types=types)
