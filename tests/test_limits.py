"""Templates, counts and config files past their limits are refused, in one process that may take 2 GiB."""

import json
import re
from pathlib import Path

import pytest

from isotron.convert.peft.settings import PeftSettings
from isotron.errors import IsotronError
from tests.convert.nemo_files import write_archive
from tests.convert.nemo_models import all_ranks, t5_state
from tests.convert.test_nemo_models import T5, T5_STACK, tiny_t5
from tests.support.capped import run_capped
from tests.support.unbounded import KEYS, TEMPLATES

SAVED = Path(__file__).parent / "fixtures" / "format-5" / "gpt"
_RUN = "import sys; from tests.support.unbounded import print_errors; print_errors(*sys.argv[1:])"


@pytest.fixture(scope="module")
def errors(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbounded")
    config = T5 | {"encoder": T5_STACK, "decoder": T5_STACK}
    archive = write_archive(folder / "archive", "t5", config, all_ranks(t5_state, tiny_t5(), config), packing=None)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return json.loads(run_capped(_RUN, llama, SAVED, archive).splitlines()[-1])


def test_a_template_cannot_take_all_time_or_memory(errors):
    for source in TEMPLATES:
        assert re.match(r"Cannot use it: it .* the limit of [\d,]+ ", errors[f"template {source[:200]}"]), source[:200]


@pytest.mark.parametrize("command", ["check-data", "export"])
@pytest.mark.parametrize("template", ["loops", "doubling"])
def test_a_command_refuses_such_a_template(errors, command, template):
    assert "the tokenizer's chat template: it needs more than the limit of" in errors[f"command {command} {template}"]


def test_a_micro_batch_size_far_above_the_batch_costs_nothing(errors):
    assert errors["micro_batch_tokens"] == "no error"


def test_each_count_in_a_config_has_a_limit(errors):
    for key in (key for keys in KEYS.values() for key in keys):
        assert f"{key} is 1000000000, but should be less than or equal to " in errors[f"key {key}"]


@pytest.mark.parametrize(
    ("case", "message"),
    {
        "all experts": "model.num_layers x model.num_moe_experts is 1,000,000, but the limit is 200,000",
        "config.json n_layer": "n_layer in .*config.json is 1,000,000,000, but the limit is 1,024",
        "config.json num_hidden_layers": "num_hidden_layers in .*config.json .* limit is 1,024",
        "config.json num_labels": "num_labels in .*config.json .* limit is 1,000,000",
        "tokenizer config.json": "num_hidden_layers in .*config.json .* limit is 1,024",
        "tokenizer extra_ids": "extra_ids in .*tokenizer_config.json .* limit is 10,000",
        "saved num_layers": "deep cannot be built:\n  model.num_layers is 1000000000, .* 1024",
        "archive num_layers": "model.encoder.num_layers is 1000000000, .* 1024",
        "archive num_sentinel_tokens": "tokenizer.num_sentinel_tokens is 1,000,000,000, but the limit is 10,000",
    }.items(),
)
def test_each_count_in_a_stored_model_has_a_limit(errors, case, message):
    assert re.search(message, errors[case])


@pytest.mark.parametrize(
    ("case", "message"),
    {
        **{
            f"{kind} {name}": "aliases in .*model_config.yaml.* expand past the limit of 10 values"
            for kind in ("saved", "archive")
            for name in ("aliases", "merges")
        },
        **{f"{kind} nesting": "model_config.yaml.* limit of 32 levels" for kind in ("saved", "archive")},
        **{f"nested {name}config.json": f"{name}config.json .* 32 levels" for name in ("", "tokenizer_", "adapter_")},
        "large config.json": "config.json is larger than the limit of 64 MiB",
        **{f"hydra {name}": "aliases in .*aliases.yaml expand past" for name in ("aliases", "defaults", "command")},
        "hydra nesting": "nesting.yaml .* limit of 32 levels",
        "hydra texts": r"At a\d, interpolations expand the config past the limit of 64 MiB",
        "hydra empty texts": r"At a\d, interpolations expand the config past the limit of 10 values",
        "hydra lists": r"At a\d, interpolations expand the config past the limit of 10 values",
        "hydra multiply": "a has no value: .*multiply takes two numbers",
    }.items(),
)
def test_a_config_file_cannot_expand_or_nest_without_limit(errors, case, message):
    assert re.search(message, errors[case])


def test_a_pattern_in_an_adapters_config_cannot_backtrack_for_ever(monkeypatch):
    monkeypatch.setattr("isotron.convert.peft.settings._PATTERN_SECONDS", 0.05)
    settings = PeftSettings({"lora_alpha": 1, "alpha_pattern": {"(.|[^#])*[#!]": 2}})
    with pytest.raises(IsotronError, match="alpha_pattern takes more than the limit"):
        settings.scale("model.layers.10.self_attn.q_proj", 8)
