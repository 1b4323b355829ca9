"""CLIP and SigLIP towers, alone or from a folder that has their text model too."""

from dataclasses import replace
from typing import Any

import torch

from isotron.configs.vision import TOWER_FIELDS, VisionArchitecture
from isotron.convert.hf.tables import ConfigRule, Family, Fields, TensorRule
from isotron.convert.tensors import read_json

_CLIP_PIXELS = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "center_crop": True,
}
_INERT_TOWER_FIELDS = {"attention_dropout", "dropout", "initializer_factor", "projection_dim", "vocab_size"}
_INERT_PAIR_FIELDS = _INERT_TOWER_FIELDS | {"text_config", "text_config_dict", "logit_scale_init_value"}


def _read_tower(fields: Fields) -> dict[str, Any]:
    kind = fields.choose("model_type", {name: name for name in ("siglip_vision_model", "clip_vision_model")})
    if fields.problems:
        return {}
    values = {"model_type": kind, **{name: fields[name] for name in TOWER_FIELDS}}
    if kind == "clip_vision_model":
        values |= {"class_token_length": 1, **_CLIP_PIXELS}
    else:
        values["vision_use_head"] = fields.get("vision_use_head", True)  # Older configs have no default for it.
    return values | _preprocessing(fields, values["image_size"])


def _preprocessing(fields: Fields, image_size: int) -> dict[str, Any]:
    """Read the settings of the folder's image processor, if it has one."""
    if not (options := image_processor(fields)):
        return {}
    sizes = [options.get(name) or image_size for name in ("size", "crop_size")]
    sides = {side for size in sizes for side in (size.values() if isinstance(size, dict) else [size]) if side}
    steps = [options.get(name, True) for name in ("do_resize", "do_rescale", "do_normalize")]
    if sides != {image_size} or not all(steps) or abs(options.get("rescale_factor", 1 / 255) * 255 - 1) > 1e-6:
        fields.problems.append(f"The image processor should resize to {image_size}, rescale by 1/255 and normalise.")
    values = {name: options[name] for name in ("image_mean", "image_std", "resample") if name in options}
    return values | {"center_crop": bool(options.get("do_center_crop"))}


def image_processor(fields: Fields) -> dict[str, Any]:
    alone, combined = (fields.folder / f"{name}_config.json" for name in ("preprocessor", "processor"))
    options = read_json(alone) if alone.exists() else {}
    return read_json(combined).get("image_processor", options) if combined.exists() else options


def tower_shapes(vision: VisionArchitecture) -> dict[str, torch.Size]:
    from transformers import AutoModel

    with torch.device("meta"):
        return {name: weight.shape for name, weight in AutoModel.from_config(vision.tower_config()).named_parameters()}


def tower_rules(vision: VisionArchitecture, theirs: str = "vision_model") -> dict[str, TensorRule]:
    return {f"vision_tower.{name}": TensorRule([f"{theirs}.{name}"]) for name in tower_shapes(vision)}


def tower_of_pair(fields: Fields) -> dict[str, Any]:
    return fields.part("vision_config", TOWER.config_rule)


TOWER = Family(
    "vision",
    ConfigRule(_read_tower, inert_fields=_INERT_TOWER_FIELDS),
    tower_rules,
    renames={r"^(?=embeddings\.|encoder\.|head\.|p\w+_laye?rnorm\.)": "vision_model."},
    is_exportable=False,
    inert_tensors=r".*position_ids|text_model\..*|(text|visual)_projection\.weight|logit_(scale|bias)",
)
PAIR = replace(TOWER, config_rule=ConfigRule(tower_of_pair, inert_fields=_INERT_PAIR_FIELDS))
