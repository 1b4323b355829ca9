"""Samples as text, with what is supervised between « and »."""

from itertools import groupby
from pathlib import Path

from tests.support.runs import bare_model, write_jsonl

TAGS = (
    "{% for tool in tools or [] %}<has>{{ tool | tojson }}{% endfor %}{% for m in messages %}<{{ m.role }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}{{ eos_token }}"
    "{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def assistant(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def dataset_of(records, *overrides, recipe="gpt_sft", template=TAGS, name="rows.jsonl"):
    """Return the training set of `records`, or without them, of the existing file `name`."""
    if template:
        Path("chat.jinja").write_text(template)
        overrides += ("model.data.chat_template=chat.jinja",)
    files = write_jsonl(name, records) if records else name
    model = bare_model(recipe, f"model.data.train_ds.file_names='{files}'", *overrides)
    return model._runtime.data.training.mixture.datasets[0]


def as_shown(dataset, index=0):
    """A sample's sequences have | between them, and EOS is $."""
    row = dataset.table[dataset.rows[index]]
    decode = dataset.formatter.tokenizer.ids_to_text
    sides = []
    for ids, supervised in zip(row.ids, row.supervised, strict=True):
        runs = groupby(zip(ids.tolist(), supervised.tolist(), strict=True), lambda pair: pair[1])
        sides.append(
            "".join(("«{}»" if on else "{}").format(decode([i for i, _ in run if i >= 0])) for on, run in runs)
        )
    return "|".join(sides).replace("<|eos|>", "$")


def shown(record, *overrides, **options):
    return as_shown(dataset_of([record], *overrides, **options))
