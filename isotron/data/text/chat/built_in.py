"""The conversation formats of NeMo's and LLaVA's checkpoints, as chat templates."""

import json

from isotron.configs.data import ChatMarkers
from isotron.data.records.record import BadRecordError
from isotron.data.text.chat.masks import Chat
from isotron.data.text.chat.template import NoEndMarkerError
from isotron.data.text.tokenizer import Tokenizer

_V1_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)
_LLAMA_2_SYSTEM = (
    "You are a helpful language and vision assistant. You are able to understand the visual content that the user "
    "provides, and assist the user with a variety of tasks using natural language."
)
_NVGPT_LABEL = (
    "quality:4,toxicity:0,humor:0,creativity:0,helpfulness:4,correctness:4,coherence:4,complexity:4,verbosity:4"
)


def _system(default: str) -> str:
    return "{{ messages[0].content if messages[0].role == 'system' else " + repr(default) + " }}"


def _turns(user: str, assistant: str) -> str:
    choice = "{% if turn.role == 'assistant' %}" + assistant + "{% else %}" + user + "{% endif %}"
    return "{% for turn in messages if turn.role != 'system' %}" + choice + "{% endfor %}"


LLAVA_TEMPLATES = {
    # The format for captions, which reduces a turn with images to those images.
    "plain": _turns(
        "{{ '<image>' * turn.content.count('<image>') or turn.content + '\\n' }}", "{{ turn.content + '\\n' }}"
    ),
    "v1": _system(_V1_SYSTEM)
    + _turns("{{ ' ' * loop.first }}USER: {{ turn.content }}", " ASSISTANT: {{ turn.content + eos_token }}")
    + "{{ ' ASSISTANT:' if add_generation_prompt }}",
    "llama_2": "{{ '[INST] <<SYS>>\\n' }}"
    + _system(_LLAMA_2_SYSTEM)
    + _turns(
        "{{ '\\n<</SYS>>\\n\\n' if loop.first else (bos_token or '') + '[INST] ' }}{{ turn.content }} [/INST]",
        " {{ turn.content }} {{ eos_token }}",
    ),
    "llama_3": "{{ '<|begin_of_text|><|start_header_id|>system<|end_header_id|>\\n\\n' }}"
    + _system(_LLAMA_2_SYSTEM)
    + "<|eot_id|>"
    + _turns(
        "<|start_header_id|>user<|end_header_id|>\n\n{{ turn.content }}<|eot_id|>",
        "<|start_header_id|>assistant<|end_header_id|>\n\n{{ turn.content }}<|eot_id|>",
    )
    + "{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' if add_generation_prompt }}",
    "nv_dpo": "{{ '<extra_id_0>System\\n' }}"
    + _system("\n")
    + "<extra_id_1>"
    + _turns(
        "User\n{{ turn.content + '\\n<extra_id_1>' }}",
        "Assistant\n{{ '<extra_id_2>' + turn.label + '\\n' if turn.label }}{{ turn.content + '\\n<extra_id_1>' }}",
    )
    + "{{ 'Assistant\\n' if add_generation_prompt }}",
    "nvgpt": "{{ '<extra_id_0>System\\n' }}"
    + _system(f"{_V1_SYSTEM}\n\n")
    + "<extra_id_1>"
    + _turns(
        "User\n{{ turn.content + '\\n<extra_id_1>' }}",
        f"Assistant\n<extra_id_2>{{{{ turn.label or {_NVGPT_LABEL!r} }}}}\n" + "{{ turn.content + '\\n<extra_id_1>' }}",
    )
    + f"{{{{ 'Assistant\\n<extra_id_2>{_NVGPT_LABEL}\\n' if add_generation_prompt }}}}",
}


def llava_source(tokenizer: Tokenizer, conv_template: str) -> str | None:
    """Return a built-in template, or None for the tokenizer's. `auto` prefers that one, if it ends its answers."""
    if conv_template != "auto":
        return LLAVA_TEMPLATES[conv_template]
    if tokenizer.backend.chat_template is None:
        return LLAVA_TEMPLATES["v1"]
    try:
        Chat(tokenizer).end_markers()
    except NoEndMarkerError:  # Such a template, as LLaVA-1.5 has, could not teach the model to stop.
        return LLAVA_TEMPLATES["v1"]
    except BadRecordError:
        pass  # Each record reports this error later.
    return None


def nemo_template(markers: ChatMarkers) -> str:
    system, turn, name_end, turn_end = (
        json.dumps(marker, ensure_ascii=False)
        for marker in (markers.system_turn_start, markers.turn_start, markers.end_of_name, markers.end_of_turn)
    )
    each = f"{{{{ {turn} + (turn.speaker or turn.role | title) + {name_end} + turn.content + {turn_end} }}}}"
    return (
        f"{{{{ {system} + 'System' + {name_end} }}}}{_system('')}{{{{ {turn_end} }}}}{_turns(each, each)}"
        f"{{{{ {turn} + 'Assistant' + {name_end} if add_generation_prompt "
        f"else {turn} * (messages[-1].role == 'assistant') }}}}"
    )
