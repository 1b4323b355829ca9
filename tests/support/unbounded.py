"""Templates and configs that would take all time or memory if they had no limit, with the ways to try them.

`tests/test_limits.py` runs this module under a memory cap. It prints each case's error, as JSON.
"""

import contextlib
import io
import json
import shutil
from pathlib import Path

import yaml

import isotron
from isotron.commands.main import main
from isotron.configs.job import parse_job
from isotron.convert.source import open_any
from isotron.data.text.chat.conversation import Conversation
from isotron.data.text.chat.template import QUESTION, ChatTemplate
from isotron.data.text.tokenizer import byte_tokenizer, load_tokenizer
from isotron.errors import IsotronError

BILLION = 10**9


def _repeated(first, step, then=""):
    loop = f"{{% for i in range(200) %}}{{% set ns.x = {step} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={first}) %}}{loop}{then}"


def _often(body):
    return "{% set big = 'ab' * 10**6 %}{% for i in range(10**5) %}" + body + "{% endfor %}"


LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = _repeated("'x'", "ns.x + ns.x")
TEMPLATES = [
    LOOPS,
    DOUBLING,
    "{% set r = range(99999) %}{% for i in r %}{% for j in r if false %}{% endfor %}{% endfor %}",
    "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
    "{% for i in [1, 1] recursive %}{{ loop([1, 1]) if loop.depth < 60 }}{% endfor %}",
    *(_repeated("'x'", step) for step in ("ns.x ~ ns.x", "'%s%s' % (ns.x, ns.x)", "'{0}{0}'.format(ns.x)")),
    *(_repeated("'x'", step) for step in ("ns.x | replace('x', 'xx')", "[ns.x, ns.x] | join", "ns.x | tojson")),
    _repeated("[1]", "ns.x + ns.x"),
    _repeated("3", "ns.x * ns.x"),
    *(_repeated("1", "(ns.x, ns.x)", f"{{{{ {use} }}}}") for use in ("ns.x", "ns.x | tojson", "{ns.x: 1} | length")),
    *(
        _repeated("1", "(ns.x, ns.x)", f"{{{{ ns.x | {use} }}}}")
        for use in ("replace(1, 2)", "format", "tojson(indent=1)")
    ),
    _repeated("1", "(ns.x, ns.x)", "{{ messages[0][ns.x] }}"),
    *(_often(body) for body in ("{{ big }}", "{{ 'c' in big }}", "{% set x = big[1:] %}", "{{ big.count('c') }}")),
    _often("x" * 100_000),
    *(
        "{{ " + expression + " }}"
        for expression in (
            *("'x' * 10**10", "10**10 * [1]", "9 ** (9 ** 9)", "1 | round(-10**9)", "(1).to_bytes(10**10)"),
            *("'x' | center(10**10)", "'x'.ljust(10**10)", "('\\t' * 99).expandtabs(10**8)"),
            *("('x\\n' * 10**5) | indent(10**5)", "range(10**5) | list | tojson(indent=10**5)"),
            *("'%9999999999s' % 1", "'%*s' % (10**10, 1)", "'%9999999999s' | format(1)"),
            *("'{:9999999999}'.format(1)", "'{:{}}'.format(1, 10**10)", "('{0}' * 10**5).format('x' * 10**5)"),
            *("range(10**5) | select | join('x' * 10**5)", "('x' * 10**5).join('y' * 10**5)"),
            *("('x' * 10**5).replace('', 'y' * 10**5)", "('x' * 10**5).translate({120: 'y' * 10**5})"),
            *("[1] | batch(10**10, 0) | list", "[1] | slice(10**10) | list", "('x' * 10**6) | wordwrap(1)"),
            *("([[1]] * 400000) | sum(start=[])", "'x' * 10**7"),
        )
    ),
    "x" * 300_000,
]
KEYS = {
    "gpt_pretrain": [
        *("model.num_layers", "model.hidden_size", "model.ffn_hidden_size", "model.num_attention_heads"),
        *("model.kv_channels", "model.num_moe_experts", "model.vocab_size", "model.max_position_embeddings"),
        *("model.data.seq_length", "model.global_batch_size", "model.make_vocab_size_divisible_by"),
        *("model.pipeline_model_parallel_size", "model.tensor_model_parallel_size"),
        *("model.peft.lora_tuning.adapter_dim", "trainer.devices", "trainer.num_nodes"),
    ],
    "t5_pretrain": ["model.tokenizer.num_sentinel_tokens", "model.decoder.num_layers", "model.data.max_ngram_size"],
    "neva_sft": ["model.vision.num_hidden_layers", "model.vision.image_size"],
}
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i}, ' * 9}]}}\n" for i in range(12))
NESTED = "[" * 100_000 + "]" * 100_000


def _interpolated(first, form):
    return f"a0: {first}\n" + "".join(f"a{i + 1}: {form.replace('@', f'${{a{i}}}')}\n" for i in range(12))


HYDRA_FILES = {
    "aliases": ALIASES,
    "nesting": f"a: {NESTED}",
    "defaults": "defaults: [aliases]",
    "texts": _interpolated("x" * 10_000, "@" * 9),
    "empty texts": _interpolated("''", "@" * 9),
    "lists": _interpolated(list(range(100)), str(["@"] * 9)),
    "multiply": "a: ${multiply:x,10000000000}",
}


def error_of(function, *arguments):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            function(*arguments)
    except (IsotronError, SystemExit) as error:
        return str(error)
    return "no error"


def _copy_with(source, name, file, content):
    """Copy a model, and give one of its files other content, or other values for some keys."""
    path = Path(shutil.copytree(source, name), file)
    if isinstance(content, dict):
        values = json.loads(path.read_text()) if path.exists() else {}
        content = json.dumps(values | content)
    path.write_text(content)
    return name


def _parse(name, *overrides):
    parse_job(isotron.load_recipe(name, overrides))


def _open(name):
    source = open_any(name, "key")
    return source.architecture, source.tokenizer()


def _template_errors(llama):
    tokenizer = byte_tokenizer()
    for source in TEMPLATES:
        yield (
            f"template {source[:200]}",
            error_of(ChatTemplate(tokenizer, source, "it", {}).render, Conversation([QUESTION])),
        )
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": turns}))
    for name, source in {"loops": LOOPS, "doubling": DOUBLING}.items():
        _copy_with(llama, name, "chat_template.jinja", source)
        job = ["-cn", "gpt_sft", f"model.restore_from_path={name}", "model.data.train_ds.file_names=[chats.jsonl]"]
        yield f"command check-data {name}", error_of(main, ["check-data", *job])
        yield f"command export {name}", error_of(main, ["export", name, f"{name}-exported"])


def _count_errors(llama, saved, archive):
    for recipe, keys in KEYS.items():
        error = error_of(_parse, recipe, *(f"{key}={BILLION}" for key in keys))
        yield from ((f"key {key}", error) for key in keys)
    settings = ["trainer.max_steps=1", "trainer.limit_val_batches=0", f"model.micro_batch_tokens={BILLION**2}"]
    yield "micro_batch_tokens", error_of(main, ["train", "-cn", "gpt_sft", "trainer.accelerator=cpu", *settings])
    yield "all experts", error_of(_parse, "gpt_pretrain", "model.num_layers=1000", "model.num_moe_experts=1000")
    for key, values in {
        "n_layer": {"model_type": "gpt2", "n_layer": BILLION},
        "num_hidden_layers": {"model_type": "qwen3", "num_hidden_layers": BILLION},
        "num_labels": {"num_labels": BILLION},
    }.items():
        yield f"config.json {key}", error_of(_open, _copy_with(llama, key, "config.json", values))
    nested = {"model_type": "llava", "text_config": {"model_type": "qwen2", "num_hidden_layers": BILLION}}
    yield "tokenizer config.json", error_of(load_tokenizer, _copy_with(llama, "llava", "config.json", nested))
    values = {"tokenizer_class": "T5Tokenizer", "extra_ids": BILLION}
    yield "tokenizer extra_ids", error_of(_open, _copy_with(llama, "t5", "tokenizer_config.json", values))

    config = yaml.safe_load(Path(saved, "model_config.yaml").read_text())
    config["architecture"]["num_layers"] = BILLION
    yield "saved num_layers", error_of(_open, _copy_with(saved, "deep", "model_config.yaml", yaml.safe_dump(config)))
    config = yaml.safe_load(Path(archive, "model_config.yaml").read_text())
    for key, group in {"num_layers": "encoder", "num_sentinel_tokens": "tokenizer"}.items():
        text = yaml.safe_dump(config | {group: config[group] | {key: BILLION}})
        yield f"archive {key}", error_of(_open, _copy_with(archive, key, "model_config.yaml", text))


def _file_errors(llama, saved, archive):
    for kind, source in {"saved": saved, "archive": archive}.items():
        own = Path(source, "model_config.yaml").read_text()
        for name, text in {"aliases": ALIASES, "merges": MERGES, "nesting": f"a: {NESTED}"}.items():
            yield (
                f"{kind} {name}",
                error_of(_open, _copy_with(source, f"{kind}-{name}", "model_config.yaml", own + text)),
            )
    for file in ("config.json", "tokenizer_config.json", "adapter_config.json"):
        yield f"nested {file}", error_of(_open, _copy_with(llama, f"nested-{file}", file, f'{{"a": {NESTED}}}'))
    with Path(_copy_with(llama, "large", "config.json", "{}"), "config.json").open("ab") as file:
        file.truncate(2**32)  # It takes no room on the disk.
    yield "large config.json", error_of(_open, "large")
    for name, text in HYDRA_FILES.items():
        Path(f"{name}.yaml").write_text(text)
        yield f"hydra {name}", error_of(_parse, f"{name}.yaml")
    yield "hydra command", error_of(main, ["train", "-cp", ".", "-cn", "defaults"])


def print_errors(llama, saved, archive):
    errors = [*_template_errors(llama), *_count_errors(llama, saved, archive), *_file_errors(llama, saved, archive)]
    print(json.dumps(dict(errors)))
