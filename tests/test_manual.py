"""The Python examples of the README and the docs. A page's examples run in order, in one namespace."""

import re
from pathlib import Path

import pytest
from PIL import Image

from isotron.configs.job import RECIPES
from isotron.convert import source
from tests.support.bert_tasks import JOBS
from tests.support.tasks import TASKS

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {name: re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL) for name, path in PAGES.items()}
STAND_INS = {"SmolLM2": "gpt", "bert-base": "bert", "flan-t5": "t5", "llava": "neva"}
WITH_HEADS = {"NER": "Tag", "cross-encoder": "Rerank", "all-MiniLM": "Embed"}


@pytest.mark.parametrize("page", [name for name, examples in EXAMPLES.items() if examples])
def test_the_examples_run(page, tmp_path, monkeypatch):
    def tiny_model(name, patterns):
        if jobs := [job for word, job in WITH_HEADS.items() if word in name]:
            (folder := tmp_path / jobs[0]).mkdir(exist_ok=True)
            return JOBS[jobs[0]](folder).source
        (kind,) = (kind for word, kind in STAND_INS.items() if word in name)
        folder = TASKS[kind](tmp_path / "hub" / kind).source
        (folder / "chat_template.jinja").write_text("{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
        return folder

    monkeypatch.setattr(source, "_download", tiny_model)
    Image.new("RGB", (20, 20)).save("cat.jpg")
    namespace = {}
    for example in EXAMPLES[page]:
        exec(compile(example, page, "exec"), namespace)


@pytest.mark.parametrize("page", PAGES)
def test_links_and_recipes_exist(page):
    text = PAGES[page].read_text()
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    assert set(re.findall(r"isotron [\w-]+ --config-name ([a-z]\w+)", text)) <= set(RECIPES)
