"""The manual's guides and examples run as written, its tables match the recipes, and its links resolve."""

import doctest
import io
import re
import shlex
from collections import defaultdict
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from fnmatch import fnmatch
from functools import cache
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from omegaconf import OmegaConf
from PIL import Image

import isotron
from isotron.commands.main import main
from isotron.configs.job import RECIPES
from isotron.data.text.tokenizer import byte_tokenizer
from tests.support import reference
from tests.support.bert_tasks import JOBS
from tests.support.processes import run_isotron
from tests.support.serving import transformers_server
from tests.support.tasks import TASKS

ROOT = Path(__file__).parent.parent
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
}
GUIDES = [page for page in PAGES if page.startswith("docs/guides/")]
EXAMPLES = [page for page in PAGES if page not in GUIDES and re.search("```(python|pycon)", PAGES[page])]

# A code block that follows "`name`:" is a file of that name.
BLOCK = re.compile(r"(?:`([\w/-]+\.\w+)`:\n\n)?```(\w+)\n(.*?)```", re.DOTALL)
TABLE_OF_KEYS = re.compile(r"^\| Key([^|]*)\| Default .*\n.*\n((?:\|.*\n)+)", re.MULTILINE)
TIMING = r"\d+:\d\d:\d\d|[\d,]+ \(median\)"
METRIC = r"-?\d+\.\d{4,}"
TOKEN_COUNTS = r"\d+ tokens, of which \d+ \([\d.]+%\)"
TEAMS = r"billing|luggage|delays"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)


def save_tiny_smollm(folder):
    """Save a tiny Llama with SmolLM2's dtype and chat markers."""
    tokenizer = byte_tokenizer().backend
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    tokenizer.chat_template = CHATML
    shape = reference.LLAMA_LIKE | {"num_hidden_layers": 1, "max_position_embeddings": 256}
    config = transformers.LlamaConfig(**shape, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id)
    reference.randomised(transformers.LlamaForCausalLM(config)).to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


STAND_INS = {
    "SmolLM2": save_tiny_smollm,
    "bert-base-uncased": lambda folder: TASKS["bert"](folder).source,
    "flan-t5": lambda folder: TASKS["t5"](folder).source,
    "llava": lambda folder: TASKS["neva"](folder).source,
    "NER": lambda folder: JOBS["Tag"](folder).source,
    "cross-encoder": lambda folder: JOBS["Rerank"](folder).source,
    "all-MiniLM": lambda folder: JOBS["Embed"](folder).source,
}


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    @cache
    def build(name):
        (save,) = (save for word, save in STAND_INS.items() if word in name)
        return save(tmp_path_factory.mktemp("hub"))

    return build


@pytest.fixture
def _with_stand_ins(tiny_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **options: tiny_model(name))


def output_of(line):
    program, *arguments = shlex.split(line)
    if program == "cat":
        return Path(*arguments).read_text("utf-8-sig")
    assert program == "isotron"
    if "trainer.devices=2" in arguments:  # Other ranks do not write to this process's streams.
        result = run_isotron(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stderr + result.stdout
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        main(arguments)
    return re.sub(r"\r.*\n", "", output.getvalue())  # Remove the libraries' progress bars.


def assert_shows(shown, output, varying):
    """Compare output with a guide's, where `...` is any text. Metrics that do not vary may differ by rounding."""
    pattern, metrics = "", []
    for piece in re.split(rf"(^\.\.\.\n|\.\.\.|{varying}|{METRIC})", shown, flags=re.MULTILINE):
        if piece in ("...\n", "..."):
            pattern += r"(?:.*\n)*?" if piece == "...\n" else ".*"
        elif re.fullmatch(varying, piece):
            pattern += f"(?:{varying})"
        elif re.fullmatch(METRIC, piece):
            pattern += f"({METRIC})"
            metrics.append(float(piece))
        else:
            pattern += re.escape(piece)
    match = re.fullmatch(pattern, output)
    assert match, f"The guide shows:\n{shown}\nThe command printed:\n{output}"
    assert list(map(float, match.groups())) == pytest.approx(metrics, abs=2e-3)


def follow(page, *, with_real_models=False):
    """Write a page's files, and run its commands and its Python in order."""
    varying = [TIMING]
    if "hf://" in PAGES[page]:  # Even a real model's metrics depend on whether the processor has bf16.
        varying += [METRIC] if with_real_models else [METRIC, TOKEN_COUNTS, TEAMS]
    namespace, port = {}, "8000"
    with ExitStack() as servers:
        for file, language, body in BLOCK.findall(PAGES[page]):
            if language == "python":
                exec(compile(body, page, "exec"), namespace)
            elif language == "pycon":
                body = body.replace("127.0.0.1:8000", f"127.0.0.1:{port}")
                body = body if with_real_models else re.sub(r"(?m)^Answer: .*", "Answer: ...", body)
                session = doctest.DocTestParser().get_doctest(body, namespace, page, page, 0)
                doctest.DebugRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(session, clear_globs=False)
                namespace = session.globs
            elif page not in GUIDES:
                continue
            elif language == "console":
                for line, shown in commands(body):
                    if line.startswith("transformers serve"):
                        port = servers.enter_context(transformers_server(line))
                        continue
                    output = output_of(line)
                    if with_real_models or not line.startswith("isotron generate"):  # A stand-in's answer is noise.
                        assert_shows(shown, output, "|".join(varying))
            else:
                assert file, f"Nothing checks this block:\n{body}"
                Path(file).parent.mkdir(parents=True, exist_ok=True)
                Path(file).write_text(body)


def commands(block):
    """Split a console block into its command lines, each with the output that is shown."""
    return [step.split("\n", 1) for step in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]]


@pytest.mark.usefixtures("_with_stand_ins")
@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_prints_what_it_shows(page):
    follow(page)


@pytest.mark.download
@pytest.mark.parametrize("page", [page for page in GUIDES if "hf://" in PAGES[page]])
def test_a_guide_prints_what_it_shows_with_the_real_model(page):
    follow(page, with_real_models=True)


@pytest.mark.usefixtures("_with_stand_ins")
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_python_examples_run(page):
    Image.new("RGB", (20, 20)).save("cat.jpg")
    follow(page)


def quoted(text):
    return re.findall(r"`([^`]*)`", text)


def documented_defaults():
    """Yield each key in the reference's tables, with a default and the recipes that it is stated for."""
    for header, rows in TABLE_OF_KEYS.findall(PAGES["docs/configuration.md"]):
        for row in rows.splitlines():
            names, defaults = row.split("|")[1:3]
            for case in re.sub(r" \((?:`[^`]*`|[^)`])*\)", "", defaults).split(";"):
                values, _, recipes = case.partition(" in ")
                values = quoted(values) * (len(quoted(names)) if len(quoted(values)) == 1 else 1)
                for name, value in zip(quoted(names), values, strict=True):
                    for key in [f"{prefix}.{name}" for prefix in quoted(header)] or [name]:
                        yield key, yaml.safe_load(value), quoted(recipes) or ["*"]


def flattened(config, prefix=""):
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def test_the_reference_has_every_key_of_every_recipe_with_its_default():
    actual, documented = defaultdict(dict), defaultdict(dict)
    for recipe in RECIPES:
        config = OmegaConf.to_container(isotron.load_recipe(recipe), resolve=True)
        assert config.pop("recipe") == recipe
        for key, value in flattened(config):
            actual[key][recipe] = value
    for key, value, patterns in documented_defaults():
        for pattern in patterns:
            recipes = [recipe for recipe in actual.get(key, ()) if fnmatch(recipe, pattern)]
            assert recipes, f"No recipe {pattern} has the key {key}."
            documented[key] |= dict.fromkeys(recipes, value)
    assert documented == actual


def test_the_manual_names_every_public_name():
    text = "".join(text for page, text in PAGES.items() if page != "CHANGELOG.md")
    public = [name for module in ("", ".models", ".losses") for name in import_module(f"isotron{module}").__all__]
    assert [name for name in public if not re.search(rf"\b{name}\b", text)] == []


def anchors(path):
    prose = BLOCK.sub("", path.read_text())
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_recipes_exist(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
    assert set(re.findall(r"isotron [\w-]+ --config-name ([a-z]\w+)", PAGES[page])) <= set(RECIPES)


def test_the_readme_links_every_page():
    assert [page for page in PAGES if page != "README.md" and f"]({page})" not in PAGES["README.md"]] == []


def test_the_source_names_only_pages_that_exist():
    files = [
        path
        for pattern in ("isotron/**/*.py", "isotron/**/*.yaml", "benchmarks/**/*.py")
        for path in ROOT.glob(pattern)
    ]
    for page, anchor in re.findall(r"(docs/[\w/]+\.md)#?([\w-]*)", "".join(path.read_text() for path in files)):
        assert page in PAGES
        assert not anchor or anchor in anchors(ROOT / page)
