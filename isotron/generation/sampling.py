"""Chooses tokens until each prompt's answer ends. GPT, NeVA and T5 share it."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import Architecture
from isotron.configs.generation import GenerationConfig
from isotron.data.samples import IMAGE_TOKEN, Sample
from isotron.data.text.tokenizer import Tokenizer, stop_ids
from isotron.engine.step import Engine
from isotron.errors import IsotronError
from isotron.generation.decoding import all_logits, decoding
from isotron.parallel.groups import all_gather_objects
from isotron.seeding import derive_seed

FinishReason = Literal["stop", "length", "repetition"]
"""The reason why an answer ended: the model ended it, it reached a limit, or it was stuck in a loop."""
LOOP_LENGTH = 512
"""An answer without a length limit is stopped once this many tokens in a row have repeated earlier text."""
_LOOP_CHECK_INTERVAL = 32
_GIVING_UP_INTERVAL = 8  # In tokens. Each check costs a collective if the model is sharded.

_listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)
"""The streaming callback. It cannot be an argument, since the models' `generate` methods have NeMo's signatures."""


@contextmanager
def streamed_to(show: Callable[[str], None]) -> Iterator[None]:
    """Call `show` with the answer so far after each token. This is meant for a single prompt."""
    token = _listener.set(show)
    try:
        yield
    finally:
        _listener.reset(token)


@dataclass(frozen=True)
class Prompt:
    sample: Sample
    text: str
    """The text that the result's `sentences` entry starts with."""
    end_marker: str | tuple[str, ...] | None = None
    """The text that ends a chat turn. There may be several, such as one for a tool call and one for an answer."""
    max_length: int | None = None
    """A limit for this prompt alone, in place of the config's. It is no error if the model has fewer positions left."""
    seed: int | None = None
    """A seed for this prompt alone, which makes its answer independent of the rank and of its place in the list."""


@dataclass
class _Answer:
    prompt: Prompt
    generator: torch.Generator
    """A generator for this answer alone, so that sampling does not depend on the rest of the batch."""
    ids: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Generation:
    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, config: GenerationConfig, gives_up: Callable[[], bool] | None = None
    ) -> None:
        """Decoding stops early once `gives_up` returns True on any of the ranks that decode together."""
        self._gives_up = gives_up
        self._engine = engine
        self._tokenizer = tokenizer
        self._architecture = engine.architecture
        self._config = config
        self._stop_ids = [each for each in stop_ids(tokenizer) if each < engine.architecture.vocab_size]

    def run(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        config = self._config
        for number, prompt in enumerate(prompts):
            require_room(prompt, f"Prompt {number}", self._architecture, config)
        seed = self._seed()
        seeds = [derive_seed(seed, i) if each.seed is None else each.seed for i, each in enumerate(prompts)]
        answers = [_Answer(each, torch.Generator().manual_seed(own)) for each, own in zip(prompts, seeds, strict=True)]
        by_length = sorted(answers, key=lambda answer: len(answer.prompt.sample.tokens))
        for start in range(0, 0 if config.max_length == 0 else len(answers), config.batch_size):
            if self._has_given_up():
                break
            self._decode(by_length[start : start + config.batch_size])
        return self._results(answers)

    def _has_given_up(self) -> bool:
        together = self._engine.groups.expert_model
        return self._gives_up is not None and any(all_gather_objects(self._gives_up(), together))

    def _seed(self) -> int:
        """Choose the seed, which must be the same on all ranks that share one copy of the model."""
        if self._config.seed is not None or self._config.use_greedy:
            return self._config.seed or 0
        groups = self._engine.groups
        seed = all_gather_objects(secrets.randbits(62), groups.expert_model)[0]
        return all_gather_objects(seed, groups.context)[0]

    def _decode(self, answers: list[_Answer]) -> None:
        with decoding(self._engine, [answer.prompt.sample for answer in answers]) as decoder:
            while True:
                tokens = self._choose(decoder.logits, answers)
                for answer, token in zip(answers, tokens.tolist(), strict=True):
                    answer.ids.append(token)
                    answer.finish_reason = self._finish_reason(answer)
                if show := _listener.get():
                    show(self._settled_text(answers[0]))
                going = [row for row, answer in enumerate(answers) if answer.finish_reason is None]
                if not going or (len(answers[0].ids) % _GIVING_UP_INTERVAL == 0 and self._has_given_up()):
                    return
                if len(going) < len(answers):
                    decoder.keep(going)
                    answers = [answers[row] for row in going]
                    tokens = tokens[going]
                decoder.advance(tokens)

    def _choose(self, logits: Tensor, answers: Sequence[_Answer]) -> Tensor:
        from transformers.generation import logits_process

        config = self._config
        nothing = logits.new_zeros(0, dtype=torch.long)
        if config.repetition_penalty != 1:
            penalise = logits_process.RepetitionPenaltyLogitsProcessor(config.repetition_penalty)
            seen = (torch.tensor([_ids(answer)], device=logits.device) for answer in answers)
            logits = torch.cat([penalise(ids, row) for ids, row in zip(seen, logits[:, None], strict=True)])
        if len(answers[0].ids) < config.min_length:
            logits[:, self._stop_ids] = -torch.inf
        if config.use_greedy:
            return logits.argmax(1)
        logits = logits / config.temperature
        if config.top_k:
            logits = logits_process.TopKLogitsWarper(config.top_k)(nothing, logits)
        if config.top_p < 1:
            logits = logits_process.TopPLogitsWarper(config.top_p)(nothing, logits)
        rows = zip(logits.softmax(1).cpu(), answers, strict=True)
        return torch.cat([probs.multinomial(1, generator=answer.generator) for probs, answer in rows]).to(logits.device)

    def _finish_reason(self, answer: _Answer) -> FinishReason | None:
        ids = answer.ids
        if ids[-1] in self._stop_ids or (self._end_strings(answer) and self._text_and_end(answer)[1] is not None):
            return "stop"
        if len(ids) >= self._max_length(answer.prompt):
            return "length"
        has_limit = self._config.max_length is not None or answer.prompt.max_length is not None
        is_checked = not has_limit and len(ids) >= self._config.min_length and len(ids) % _LOOP_CHECK_INTERVAL == 0
        return "repetition" if is_checked and _is_looping(ids) else None

    def _max_length(self, prompt: Prompt) -> int:
        """Return the limit on new tokens. The cache grows with the answer, so an unused limit costs nothing."""
        config = self._config
        if prompt.max_length is None and config.max_length is not None:
            return config.max_length
        wanted = prompt.max_length or max(self._architecture.max_position_embeddings, config.min_length)
        limit = self._architecture.position_limit
        return min(wanted, limit - len(prompt.sample.tokens)) if limit else wanted

    def _settled_text(self, answer: _Answer) -> str:
        """Return the text that later tokens cannot change: no partial character, and no start of an end string."""
        text, end = self._text_and_end(answer)
        if answer.finish_reason:
            return text[:end]
        text = text.rstrip("\ufffd")
        starts = (ending[:length] for ending in self._end_strings(answer) for length in range(1, len(ending)))
        return text.removesuffix(max(filter(text.endswith, starts), key=len, default=""))

    def _end_strings(self, answer: _Answer) -> list[str]:
        marker = answer.prompt.end_marker
        return [*self._config.end_strings, *filter(None, marker if isinstance(marker, tuple) else [marker])]

    def _text_and_end(self, answer: _Answer) -> tuple[str, int | None]:
        """Decode the answer without EOS, and find its first end string after `min_length` tokens."""
        decode = self._tokenizer.ids_to_text
        ids = answer.ids
        ids = ids[:-1] if ids and ids[-1] in self._stop_ids else ids
        # Decode after a token of the prompt, because a text's first token loses its leading space.
        lead = [] if answer.prompt.sample.source is not None else _ids(answer)[: -len(answer.ids) or None][-1:]
        lead = [] if "\ufffd" in decode(lead) else lead
        text = decode(lead + ids).removeprefix(decode(lead))
        earliest = len(decode(lead + ids[: self._config.min_length])) - len(decode(lead))
        return text, min(
            (at for end in self._end_strings(answer) if (at := text.find(end, earliest)) >= 0), default=None
        )

    def _results(self, answers: Sequence[_Answer]) -> dict[str, Any]:
        config = self._config
        backend = self._tokenizer.backend
        completions = [text[:end] for text, end in map(self._text_and_end, answers)]
        token_ids = [answer.ids if answer.prompt.sample.source is not None else _ids(answer) for answer in answers]
        pieces = [[backend.decode([token]) for token in ids] for ids in token_ids]
        scored = [self._log_probs(answer) for answer in answers if config.compute_logprob or config.all_probs]
        return {
            "sentences": [answer.prompt.text + text for answer, text in zip(answers, completions, strict=True)],
            "completions": completions,
            "finish_reasons": [answer.finish_reason or "length" for answer in answers],
            "tokens": [backend.convert_ids_to_tokens(ids) for ids in token_ids],
            "token_ids": token_ids,
            "offsets": [list(accumulate(map(len, each), initial=0))[:-1] for each in pieces],
            "logprob": [own for own, _ in scored] if scored else None,
            "full_logprob": [full for _, full in scored] if config.all_probs else None,
        }

    def _log_probs(self, answer: _Answer) -> tuple[list[float], Tensor | None]:
        """Compute the log-probability of every token but the first, before any penalty or temperature."""
        tokens = np.append(answer.prompt.sample.tokens, answer.ids).astype(np.int64)
        is_text = torch.from_numpy(tokens != IMAGE_TOKEN)
        is_text[is_text.int().argmax()] = False
        logits = all_logits(self._engine, replace(answer.prompt.sample, tokens=tokens))
        full = logits[:-1].float().log_softmax(1).cpu()[is_text[1:]]
        own = full.gather(1, torch.from_numpy(tokens)[is_text, None])[:, 0]
        return own.tolist(), full if self._config.all_probs else None


def require_room(prompt: Prompt, name: str, architecture: Architecture, config: GenerationConfig) -> None:
    """Check that the model can read the prompt, and has positions left for its answer. Errors call it `name`."""
    sample = prompt.sample
    tokens = sample.tokens if sample.source is None else sample.source
    if not len(tokens):
        raise IsotronError(f"{name} is empty. Give it text, or set add_BOS.")
    if ((tokens < 0) & (tokens != IMAGE_TOKEN)).any() or tokens.max() >= architecture.vocab_size:
        raise IsotronError(f"{name} has a token that is not among the model's {architecture.vocab_size}.")
    key = "min_length" if config.max_length is None else "max_length"
    new_tokens = max(config.min_length, 1) if config.max_length is None else config.max_length
    limit = architecture.position_limit
    if limit and max(len(tokens), len(sample.tokens) + new_tokens) > limit:
        asked = f", and {key} is {getattr(config, key)}" if getattr(config, key) else ""
        raise IsotronError(
            f"{name} has {len(tokens)} tokens{asked}, but the model has {limit} positions for a prompt "
            f"and its answer. Shorten {'one of them' if asked else 'it'}."
        )


def _is_looping(ids: list[int]) -> bool:
    tail = ids[-LOOP_LENGTH:]
    periods = range(1, len(ids) - LOOP_LENGTH + 1)
    return any(ids[-1 - period] == ids[-1] and ids[-LOOP_LENGTH - period : -period] == tail for period in periods)


def _ids(answer: _Answer) -> list[int]:
    """Return the tokens of the prompt and the answer, without the images' positions."""
    tokens = answer.prompt.sample.tokens
    return [*tokens[tokens != IMAGE_TOKEN].tolist(), *answer.ids]
