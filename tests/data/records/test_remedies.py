"""A problem that a setting solves is said once, with that setting."""

from pathlib import Path

import pytest

from isotron.errors import IsotronError
from tests.tasks.specs import bare_spec

CHAT = '{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}\n'
TICKETS = "Message,Prio,Team\n" + "".join(f"It broke on day {n},P{n % 2},{'ABC'[n % 3]}\n" for n in range(30))


def error_of(recipe, name, content):
    Path(name).write_bytes(content.encode("cp1252"))
    with pytest.raises(IsotronError) as raised:
        bare_spec(recipe, f"model.data.train_ds.file_names={name}").load_split("train")
    return str(raised.value)


@pytest.mark.parametrize(
    ("name", "content", "setting"),
    [
        ("a.jsonl", CHAT * 30, "model.data.chat_template=chatml"),
        ("a.csv", "input,output\n" + "caf\xe9,b\n" * 30, "model.data.encoding=cp1252"),
    ],
    ids=["template", "encoding"],
)
def test_a_problem_of_the_settings_is_said_once(name, content, setting):
    (line,) = error_of("gpt_sft", name, content).splitlines()
    assert setting in line
    assert "The same goes for 29 more" in line


def test_every_column_that_could_be_the_label_is_named():
    assert "label_key=Prio\nThe label could also be in 'Team'." in error_of("bert_classify", "a.csv", TICKETS)
