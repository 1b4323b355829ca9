"""A config field that transformers never reads cannot change a model. One that it reads is applied or rejected."""

import inspect
import json
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
import transformers

from isotron import IsotronError
from isotron.convert.hf.architectures import FAMILIES
from isotron.convert.hf.tables import Fields
from isotron.convert.source import open_any
from isotron.models import MegatronGPTModel
from tests.support import reference

IDS = torch.arange(40).view(2, 20)
HARMLESS = {"predict_special_tokens": True, "rope_interleaved": True, "trained_by": {"tool": "ours"}}


def config_of(model_type):
    own = {"num_key_value_heads": 8} if model_type == "nemotron" else {}
    return json.loads(transformers.AutoConfig.for_model(model_type, **own).to_json_string())


def translated(config):
    family = FAMILIES[config["model_type"]]
    fields = Fields(transformers.CONFIG_MAPPING[config["model_type"]].from_dict(config), Path(), dict)
    return fields.translate(family.config_rule), fields


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_field_that_nothing_reads_is_named_and_changes_nothing(model_type):
    config = config_of(model_type)
    inner = {name: config[name] | HARMLESS for name in ("text_config", "vision_config") if name in config}
    architecture, fields = translated(config | HARMLESS | inner)
    assert (architecture, fields.problems) == (translated(config)[0], [])
    assert "predict_special_tokens, rope_interleaved, trained_by" in fields.warnings[-1]


@pytest.mark.parametrize("model_type", [name for name, family in FAMILIES.items() if family.is_exportable])
def test_every_undeclared_field_that_a_family_looks_for_is_accounted_for(model_type):
    """This fails when a later transformers starts to read a field that its config class does not declare."""
    _, fields = translated(config_of(model_type))
    source = inspect.getsource(import_module(type(fields.config).__module__.replace("configuration_", "modeling_")))
    looked_for = set(re.findall(r'(?:get|has)attr\((?:self\.)?config, "(\w+)"', source))
    declared = {name for name in looked_for if hasattr(fields.config, name)}
    # Isotron reads head_dim wherever it is set, and embedding_size only skips a check of the sizes.
    assert {name for name in looked_for - declared if "dropout" not in name} <= {"head_dim", "embedding_size"}


def with_fields(folder, **fields):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    "fields", [HARMLESS, {"sliding_window": 4}, {"auto_map": {"AutoModel": "own.Model"}}, {"is_causal": True}]
)
def test_such_a_folder_has_transformers_logits(fields):
    folder = reference.save_tiny_model("llama", Path("model"))
    with_fields(folder, **fields)
    reference.assert_close(MegatronGPTModel.restore_from(folder)(IDS), reference.load(folder)(IDS).logits)


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"is_causal": False}),
        ("gpt2", {"is_causal": False}),
        ("llama", {"quantization_config": {"quant_method": "awq"}}),
        ("llama", {"transformers_weights": "other.safetensors"}),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"] * 16}),
    ],
)
def test_an_undeclared_field_that_transformers_reads_is_refused(model_type, fields):
    Path("config.json").write_text(json.dumps({"model_type": model_type, **fields}))
    with pytest.raises(IsotronError, match=f"{next(iter(fields))} is "):
        open_any(".", "path")
