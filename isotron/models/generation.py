"""Chooses tokens until each prompt's answer ends. GPT, NeVA and T5 share it."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotron.configs.architecture import Architecture
from isotron.configs.generation import GenerationConfig
from isotron.data.micro_batches import unweighted_batch
from isotron.data.samples import IMAGE_TOKEN, Sample
from isotron.data.tokenizer import Tokenizer, stop_ids
from isotron.engine.decoding import decoding
from isotron.engine.groups import all_gather_objects
from isotron.engine.step import Engine
from isotron.errors import IsotronError
from isotron.seeding import derive_seed


@dataclass(frozen=True)
class Prompt:
    sample: Sample
    text: str
    """What `sentences` starts with."""
    end_marker: str | None = None
    """A conversation's own."""


@dataclass
class _Answer:
    prompt: Prompt
    generator: torch.Generator
    """Its own, so that a sampled answer does not depend on the others in its batch."""
    ids: list[int] = field(default_factory=list)


class Generation:
    def __init__(
        self, engine: Engine, tokenizer: Tokenizer, architecture: Architecture, config: GenerationConfig
    ) -> None:
        self._engine, self._tokenizer, self._architecture, self._config = engine, tokenizer, architecture, config
        self._stop_ids = [each for each in stop_ids(tokenizer) if each < architecture.vocab_size]

    def run(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        config = self._config
        for number, prompt in enumerate(prompts):
            self._require_room(prompt.sample, number)
        seed = secrets.randbits(62) if config.seed is None else config.seed
        seed = all_gather_objects(seed, self._engine.groups.tensor)[0]  # Tensor ranks must draw alike.
        answers = [_Answer(each, torch.Generator().manual_seed(derive_seed(seed, i))) for i, each in enumerate(prompts)]
        by_length = sorted(answers, key=lambda answer: len(answer.prompt.sample.tokens))
        for start in range(0, len(answers) if config.max_length else 0, config.batch_size):
            self._decode(by_length[start : start + config.batch_size])
        return self._results(answers)

    def _decode(self, answers: list[_Answer]) -> None:
        with decoding(self._engine, [answer.prompt.sample for answer in answers]) as decoder:
            while True:
                tokens = self._choose(decoder.logits, answers)
                for answer, token in zip(answers, tokens.tolist(), strict=True):
                    answer.ids.append(token)
                going = [row for row, answer in enumerate(answers) if not self._has_ended(answer)]
                if not going:
                    return
                if len(going) < len(answers):
                    decoder.keep(torch.tensor(going, device=tokens.device))
                    answers, tokens = [answers[row] for row in going], tokens[going]
                decoder.advance(tokens)

    def _choose(self, logits: Tensor, answers: Sequence[_Answer]) -> Tensor:
        from transformers.generation import logits_process

        config, nothing = self._config, logits.new_zeros(0, dtype=torch.long)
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
        return torch.cat([odds.multinomial(1, generator=answer.generator) for odds, answer in rows]).to(logits.device)

    def _has_ended(self, answer: _Answer) -> bool:
        if len(answer.ids) == self._config.max_length or answer.ids[-1] in self._stop_ids:
            return True
        return bool(self._end_strings(answer)) and self._text_and_end(answer)[1] is not None

    def _end_strings(self, answer: _Answer) -> list[str]:
        return [*self._config.end_strings, *filter(None, [answer.prompt.end_marker])]

    def _text_and_end(self, answer: _Answer) -> tuple[str, int | None]:
        """The answer without EOS, and where its first end string after `min_length` tokens starts."""
        decode, ids = self._tokenizer.ids_to_text, answer.ids
        ids = ids[:-1] if ids and ids[-1] in self._stop_ids else ids
        # Decoded after a token of the prompt, because a text's first token loses its leading space.
        lead = [] if answer.prompt.sample.source is not None else _ids(answer)[: -len(answer.ids) or None][-1:]
        lead = [] if "\ufffd" in decode(lead) else lead
        text = decode(lead + ids).removeprefix(decode(lead))
        earliest = len(decode(lead + ids[: self._config.min_length])) - len(decode(lead))
        return text, min(
            (at for end in self._end_strings(answer) if (at := text.find(end, earliest)) >= 0), default=None
        )

    def _results(self, answers: Sequence[_Answer]) -> dict[str, Any]:
        config, backend = self._config, self._tokenizer.backend
        completions = [text[:end] for text, end in map(self._text_and_end, answers)]
        token_ids = [answer.ids if answer.prompt.sample.source is not None else _ids(answer) for answer in answers]
        pieces = [[backend.decode([token]) for token in ids] for ids in token_ids]
        scored = [self._log_probs(answer) for answer in answers if config.compute_logprob or config.all_probs]
        return {
            "sentences": [answer.prompt.text + text for answer, text in zip(answers, completions, strict=True)],
            "completions": completions,
            "tokens": [backend.convert_ids_to_tokens(ids) for ids in token_ids],
            "token_ids": token_ids,
            "offsets": [list(accumulate(map(len, each), initial=0))[:-1] for each in pieces],
            "logprob": [own for own, _ in scored] if scored else None,
            "full_logprob": [full for _, full in scored] if config.all_probs else None,
        }

    def _log_probs(self, answer: _Answer) -> tuple[list[float], Tensor | None]:
        """Of every token but the first, from the model as it is: before any penalty or temperature."""
        tokens = np.append(answer.prompt.sample.tokens, answer.ids).astype(np.int64)
        with self._engine.inference() as network:
            batch = unweighted_batch([replace(answer.prompt.sample, tokens=tokens)]).to(self._engine.device)
            is_text = torch.from_numpy(tokens != IMAGE_TOKEN)
            is_text[is_text.int().argmax()] = False
            full = network.logits(batch)[0, :-1].float().log_softmax(1).cpu()[is_text[1:]]
        own = full.gather(1, torch.from_numpy(tokens)[is_text, None])[:, 0]
        return own.tolist(), full if self._config.all_probs else None

    def _require_room(self, sample: Sample, number: int) -> None:
        architecture = self._architecture
        tokens = sample.tokens if sample.source is None else sample.source
        if not len(tokens):
            raise IsotronError(f"Prompt {number} is empty. Give it text, or set add_BOS.")
        if ((tokens < 0) & (tokens != IMAGE_TOKEN)).any() or tokens.max() >= architecture.vocab_size:
            raise IsotronError(f"Prompt {number} has a token that is not among the model's {architecture.vocab_size}.")
        needed = max(len(tokens), len(sample.tokens) + self._config.max_length)
        if architecture.has_learned_positions and needed > architecture.max_position_embeddings:
            raise IsotronError(
                f"Prompt {number} has {len(tokens)} tokens, and max_length is {self._config.max_length}, but the "
                f"model has {architecture.max_position_embeddings} positions. Shorten one of them."
            )


def _ids(answer: _Answer) -> list[int]:
    """The prompt's and the answer's, without the positions of pictures."""
    tokens = answer.prompt.sample.tokens
    return [*tokens[tokens != IMAGE_TOKEN].tolist(), *answer.ids]
