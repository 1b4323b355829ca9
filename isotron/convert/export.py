"""Writes a Hugging Face folder: the import tables, read backwards."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from isotron.atomic import written_aside
from isotron.configs.architecture import Architecture, EncoderDecoderArchitecture
from isotron.configs.section import flatten, parse_section
from isotron.configs.vision import NevaArchitecture
from isotron.convert.hugging_face import FAMILIES
from isotron.convert.llava_export import as_llava
from isotron.convert.tables import Family, Fields
from isotron.convert.tensors import TensorsInMemory, write_tensors
from isotron.data.chat import Chat
from isotron.data.records import BadRecordError
from isotron.data.tokenizer import Tokenizer, stop_ids
from isotron.errors import IsotronError


def require_free(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise IsotronError(f"{folder} exists, so it is left alone. Remove it, or choose another path.")


def write_hugging_face(
    folder: Path,
    kind: str,
    architecture: Architecture,
    weights: dict[str, Tensor],
    tokenizer: Tokenizer,
    dtype: torch.dtype,
) -> None:
    require_free(folder)
    companion = tokenizer.backend
    if isinstance(architecture, NevaArchitecture):
        language, tensors = _translate("gpt", architecture.language, weights, tokenizer)
        config, tensors, companion = as_llava(architecture, language, tensors, weights, tokenizer)
    else:
        config, tensors = _translate(kind, architecture, weights, tokenizer)
    config["dtype"] = str(dtype).removeprefix("torch.")
    with written_aside(folder.resolve()) as draft:
        draft.mkdir()
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        write_tensors({name: tensor.to(dtype) for name, tensor in tensors.items()}, draft / "model.safetensors")
        companion.save_pretrained(draft)
        if config["architectures"][0].endswith(("CausalLM", "LMHeadModel", "Generation")):
            start = {key: config[key] for key in ("decoder_start_token_id",) if key in config}
            (draft / "generation_config.json").write_text(json.dumps(_generation_config(tokenizer) | start, indent=2))


def _translate(
    kind: str, architecture: Any, weights: dict[str, Tensor], tokenizer: Tokenizer
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """As the first family whose config, imported again, gives this very architecture."""
    query_scales = {}
    # T5 does not scale its attention scores, so the queries take that on.
    for name in ("encoder", "decoder") if isinstance(architecture, EncoderDecoderArchitecture) else ():
        if (stack := getattr(architecture, name)).normalize_attention_scores:
            query_scales[name] = stack.kv_channels**-0.5
            architecture = replace(architecture, **{name: replace(stack, normalize_attention_scores=False)})
    obstacles = {}
    for model_type, family in FAMILIES.items():
        if family.kind != kind or family.config is None:
            continue
        config = {"model_type": model_type, **_token_ids(tokenizer), **family.config(architecture)}
        if getattr(architecture, "reward_head", False) and config["pad_token_id"] == config["eos_token_id"]:
            config["pad_token_id"] = None  # transformers would take the closing EOS for padding, and read before it.
        obstacles[model_type] = _obstacles(family, config, architecture, weights)
        if not obstacles[model_type]:
            tensors = {
                source: tensor
                for name, rule in family.rules(architecture).items()
                for source, tensor in zip(rule.sources, rule.split(weights[name]), strict=True)
            }
            if "cls.predictions.decoder.bias" in tensors:  # An untied BERT keeps a second one, which nothing reads.
                tensors["cls.predictions.bias"] = tensors["cls.predictions.decoder.bias"].clone()
            for name in tensors:
                if name.endswith("Attention.q.weight"):
                    tensors[name] = tensors[name] * query_scales.get(name.partition(".")[0], 1)
            return config, tensors
    nearest = min(obstacles, key=lambda model_type: len(obstacles[model_type]))
    raise IsotronError(
        f"transformers has no architecture for this model. The nearest, {nearest}, cannot have "
        f"{', '.join(obstacles[nearest])}."
    )


def _obstacles(family: Family, config: dict[str, Any], architecture: Any, weights: Mapping[str, Tensor]) -> list[str]:
    import transformers

    stored = {rule.sources[0]: weights[name] for name, rule in family.rules(architecture).items() if name in weights}
    try:
        parsed = transformers.CONFIG_MAPPING[config["model_type"]].from_dict(json.loads(json.dumps(config)))
    except Exception as error:  # transformers' validators raise errors of many kinds.
        return [f"these sizes ({str(error).splitlines()[-1].strip()})"]
    values = family.architecture(Fields(parsed, Path(), lambda: TensorsInMemory(stored)))
    imported = parse_section(type(architecture), values, "model", [])
    ours, theirs = (flatten(asdict(each), "model") for each in (architecture, imported))
    if getattr(architecture, "bias", False):  # Then queries, keys and values have one anyway.
        ours.pop("model.qkv_bias", None)
    if not architecture.has_learned_positions:
        del ours["model.max_position_embeddings"]
    return [f"{key}={value}" for key, value in ours.items() if theirs.get(key) != value]


def _token_ids(tokenizer: Tokenizer) -> dict[str, int | None]:
    return {f"{role}_token_id": getattr(tokenizer.backend, f"{role}_token_id") for role in ("bos", "eos", "pad")}


def _generation_config(tokenizer: Tokenizer) -> dict[str, Any]:
    """A chat's end marker stops generation too, where it is a token."""
    try:
        marker = tokenizer.text_to_ids(Chat(tokenizer).end_marker)[-1:]
    except BadRecordError:
        marker = []
    special = [each for each in marker if each in tokenizer.backend.added_tokens_decoder]
    ends = list(dict.fromkeys([*stop_ids(tokenizer), *special]))
    return _token_ids(tokenizer) | {"eos_token_id": ends or None}
