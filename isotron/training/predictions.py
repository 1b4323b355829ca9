"""Lets the model answer the prompts of validation or test samples."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from isotron.configs.generation import GenerationConfig
from isotron.data.records.dataset import RecordDataset
from isotron.data.records.record import BadRecordError
from isotron.data.samples import IMAGE_TOKEN, NO_LABEL, Dataset, Sample, main_term
from isotron.data.text.tokenizer import stop_ids
from isotron.generation.sampling import Generation, Prompt
from isotron.training.reference_answers import ReferenceAnswers
from isotron.training.runtime import Runtime
from isotron.training.sample_text import text_of

_PROMPTS_PER_TRAINING_SAMPLE = 4
"""Decoding keeps keys and values but no activations, so it has room for more rows than a micro-batch has."""
_PROMPTS_AT_ONCE = 16
"""For a job whose micro-batches are filled by tokens."""


@dataclass(frozen=True)
class Prediction:
    origin: str
    input: str
    pred: str
    label: str
    has_prompt: bool
    """A text that is supervised throughout has only its first token."""
    is_cut: bool
    """Whether a limit ended the answer before the model did."""


def prompts_at_once(runtime: Runtime) -> int:
    size = runtime.config.micro_batch_size
    return _PROMPTS_PER_TRAINING_SAMPLE * size if size else _PROMPTS_AT_ONCE


def predict(
    runtime: Runtime,
    samples: Sequence[Sample],
    references: ReferenceAnswers,
    max_new_tokens: Callable[[int], int],
    gives_up: Callable[[], bool] | None = None,
) -> list[Prediction]:
    """Answer each sample's prompt greedily. `max_new_tokens` gives the limit for a label of so many tokens.

    The ranks that together hold one copy of the weights call it with the same samples. Once `gives_up` returns true
    on any of them, the answers are left unfinished.
    """
    spec = runtime.spec
    tokenizer = spec.tokenizer
    architecture = spec.architecture
    end_markers = _end_markers(references.dataset)
    endings = [*end_markers, *(tokenizer.ids_to_text([each]) for each in stop_ids(tokenizer))]
    prompts = []
    labels = []
    for sample in samples:
        prompt, answer = _split_at_last_answer(sample)
        decoded = _without_endings(text_of(answer, tokenizer, after=prompt.tokens), endings)
        label = _without_endings(references.whole(sample, decoded), endings)
        length = len(answer) if label == decoded else len(tokenizer.text_to_ids(label))
        text = text_of(prompt.tokens if prompt.source is None else prompt.source, tokenizer)
        prompts.append(Prompt(prompt, text, end_markers, max_new_tokens(length)))
        labels.append(label)
    config = GenerationConfig(batch_size=prompts_at_once(runtime))
    results = Generation(runtime.engine, tokenizer, architecture, config, gives_up).run(prompts)
    answers = zip(prompts, results["completions"], labels, results["finish_reasons"], strict=True)
    return [
        Prediction(prompt.sample.origin, prompt.text, answer.strip(), label, _has_prompt(prompt.sample), why != "stop")
        for prompt, answer, label, why in answers
    ]


def _has_prompt(prompt: Sample) -> bool:
    return prompt.source is not None or len(prompt.tokens) > 1


def _split_at_last_answer(sample: Sample) -> tuple[Sample, np.ndarray]:
    """The answer is the last run of supervised tokens. Of a pair, it is the chosen one's."""
    sample = sample.last_sequence()
    labels = main_term(sample.labels)
    stop = np.flatnonzero(labels != NO_LABEL)[-1] + 1
    start = np.flatnonzero(labels[:stop] == NO_LABEL).max(initial=-1) + 1
    tokens = sample.tokens[: start + 1]
    is_picture = sample.tokens == IMAGE_TOKEN
    pictures = len(sample.images) * int(is_picture[: start + 1].sum()) // max(int(is_picture.sum()), 1)
    prompt = replace(sample, tokens=tokens, images=sample.images[:pictures], positions=None, segments=None)
    return replace(prompt, labels={}, fields={}), labels[start:stop]


def _end_markers(dataset: Dataset) -> tuple[str, ...]:
    """A chat's answers need not end with EOS."""
    if isinstance(dataset, RecordDataset) and hasattr(dataset.encoder, "chat"):
        with suppress(BadRecordError):  # The tokenizer has no chat template.
            return dataset.encoder.chat.end_markers()
    return ()


def _without_endings(text: str, endings: Sequence[str]) -> str:
    text = text.strip()
    for ending in endings:
        text = text.removesuffix(ending.strip()).rstrip()
    return text
