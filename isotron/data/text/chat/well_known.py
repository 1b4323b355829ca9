"""The chat formats that `model.data.chat_template` can name, and the template of another model."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.conversation import Conversation, Turn
from isotron.data.text.chat.template import QUESTION, ChatTemplate
from isotron.data.text.tokenizer import Tokenizer

_BOS = "{{ bos_token }}"
_EOS = "{{ eos_token }}"
_CONTENT = "{{ message.content }}"
_TRIMMED = "{{ message.content | trim }}"
_OPENING_SYSTEM = "{{ messages[0].content + '\\n\\n' if loop.index0 == 1 and messages[0].role == 'system' }}"
"""The system message at the start of the first question, for formats that have no turn for it."""
_ONLY_FIRST = (
    "{{ raise_exception('In this chat format, only the first turn can be a system turn.') if not loop.first }}"
)


@dataclass(frozen=True)
class ChatFormat:
    """A chat template, with the tokens that it needs."""

    source: str | Mapping[str, str]
    """The Jinja source, or several by their names, as in transformers."""
    markers: Mapping[str, bool]
    """The tokens that it writes, and whether each is special."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "ChatFormat":
        """Take the tokenizer's template, and those of its added tokens that the template writes."""
        source = tokenizer.backend.chat_template
        texts = []
        for each in source.values() if isinstance(source, Mapping) else [source]:
            texts.append(each)
            # A template may build a marker from a role. BOS and EOS are left to the tokenizer that gets the template.
            template = ChatTemplate(tokenizer, "{% set bos_token, eos_token = '', '' %}" + each, "", {})
            for turns in ([QUESTION], [Turn("system", "!"), QUESTION]):
                with suppress(BadRecordError):
                    texts.append(template.render(Conversation([*turns, Turn("assistant", "!")])))
        written = "\n".join(texts)
        tokens = [token for _, token in sorted(tokenizer.backend.added_tokens_decoder.items())]
        tags = [token for token in tokens if token.content.startswith(("<", "[")) and len(token.content) > 1]
        return cls(source, {token.content: token.special for token in tags if token.content in written})


def _format(turns: Mapping[str, str], prompt: str, *markers: str, start: str = "") -> ChatFormat:
    """Build a format from the Jinja text of each role's turn, and from the plain text that opens an answer."""
    # transformers drops a line break that follows a tag, so each text starts with an empty expression.
    cases = "{% el".join(f"if message.role == '{role}' %}}{{{{ '' }}}}{text}" for role, text in turns.items())
    refusal = "{{ raise_exception('This chat format has no ' + message.role + ' turns.') }}"
    source = (
        f"{start}{{% for message in messages %}}{{% {cases}{{% else %}}{refusal}{{% endif %}}{{% endfor %}}"
        f"{{{{ {json.dumps(prompt)} if add_generation_prompt }}}}"
    )
    return ChatFormat(source, dict.fromkeys(markers, True))


def _each_role(turn: str, *more_roles: str) -> dict[str, str]:
    return {role: turn.replace("ROLE", role) for role in ("system", "user", "assistant", *more_roles)}


FORMATS = {
    "alpaca": _format(
        {
            "system": f"{_CONTENT}\n\n",
            "user": f"### Instruction:\n{_CONTENT}\n\n",
            "assistant": f"### Response:\n{_CONTENT}{_EOS}"
            + "{{ '\\n\\n' if add_generation_prompt or not loop.last }}",
        },
        "### Response:\n",
    ),
    "chatml": _format(
        _each_role(f"<|im_start|>ROLE\n{_CONTENT}<|im_end|>\n", "tool"),
        "<|im_start|>assistant\n",
        *("<|im_start|>", "<|im_end|>"),
    ),
    "gemma": _format(
        {
            "system": _ONLY_FIRST,
            "user": f"<start_of_turn>user\n{_OPENING_SYSTEM}{_TRIMMED}<end_of_turn>\n",
            "assistant": f"<start_of_turn>model\n{_TRIMMED}<end_of_turn>\n",
        },
        "<start_of_turn>model\n",
        *("<start_of_turn>", "<end_of_turn>"),
        start=_BOS,
    ),
    "llama3": _format(
        _each_role(f"<|start_header_id|>ROLE<|end_header_id|>\n\n{_TRIMMED}<|eot_id|>"),
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        *("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        start=_BOS,
    ),
    "mistral": _format(
        {
            "system": _ONLY_FIRST,
            "user": f"[INST] {_OPENING_SYSTEM}{_CONTENT}[/INST]",
            "assistant": f" {_TRIMMED}{_EOS}",
        },
        "",
        *("[INST]", "[/INST]"),
        start=_BOS,
    ),
    "phi3": _format(
        _each_role(f"<|ROLE|>\n{_CONTENT}<|end|>\n"),
        "<|assistant|>\n",
        *("<|system|>", "<|user|>", "<|assistant|>", "<|end|>"),
    ),
    "zephyr": _format(
        _each_role(f"<|ROLE|>\n{_CONTENT}{_EOS}\n"), "<|assistant|>\n", *("<|system|>", "<|user|>", "<|assistant|>")
    ),
}
