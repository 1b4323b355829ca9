"""Writes adapters as a folder that peft loads."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from isotron.configs.architecture import BertArchitecture
from isotron.configs.peft import TOKEN_ROWS, is_adapter
from isotron.configs.vision import NevaArchitecture
from isotron.convert.hf.architectures.shared.bert_like import label_head_of
from isotron.convert.hf.export import Exported, ExportLayout, translate, write_hugging_face
from isotron.convert.hf.sentence_transformers import write_modules
from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.hf.tables import TensorRule
from isotron.convert.hf.tokenizer_export import save_tokenizer
from isotron.convert.lazy import LazyTensor
from isotron.convert.location import ADAPTER_CONFIG, MODULES_FILE
from isotron.convert.peft import encoders, experts
from isotron.convert.peft.settings import ADAPTER_WEIGHTS, BASE_FOLDER, PREFIX
from isotron.convert.peft.token_rows import ROWS_SUFFIX
from isotron.convert.precision import rounded
from isotron.convert.saved_model import GENERATION_FILE, WHOLE
from isotron.convert.stored import ModelSource, has_vocabulary_rows, listed_ids
from isotron.convert.tensors import index_of, open_tensors, read_json, write_file
from isotron.data.text.tokenizer import HUB_SCHEME
from isotron.errors import first_few, printable, warn_once

_TASK_TYPES = {"gpt": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM"}
_TRAINED_WHOLE = ("reward_head.", "projector.")


def write_peft(draft: Path, folder: Path, source: ModelSource[Any], model: Exported, dtype: str) -> None:
    """Write the adapters in `dtype` to `draft`, which will become `folder`.

    `model` is their base, which is written too unless transformers can open it.
    """
    lora = source.lora
    assert lora is not None
    base = _usable_base(source)
    padding = base.config.pad_token_id if base and model.is_reward_model else None
    if padding is not None and padding != model.tokenizer_backend().pad_token_id:
        base = None  # transformers would skip that base's padding token, such as the EOS that the reward is read at.
    if base and base.architecture.vocab_size != model.architecture.vocab_size != len(model.tokenizer.backend):
        base = None  # AutoPeftModel resizes the base to the tokenizer's size.
    translation = translate(model)
    adapters, targets = _adapters(source, translation, is_neva=model.kind == "neva")
    rows = _token_rows(source, model, translation, lora.trainable_tokens)
    if model.kind == "t5" and len(rows) > 1:
        # transformers marks every T5 as tied, so peft would put the embeddings' rows into an untied output layer too.
        merged = source.weights()
        changed = {name: merged(name, each.shape) for name, each in model.weights.items() if has_vocabulary_rows(name)}
        model, rows, base = replace(model, weights=model.weights | changed), {}, None
    whole = _trained_whole(model, translation, has_own_base=base is None)
    name = base.location.lasting_name if base else str(folder.resolve() / BASE_FOLDER)
    revision = ""
    if name.startswith(HUB_SCHEME):
        name, _, revision = name.removeprefix(HUB_SCHEME).partition("@")
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _task_type(model),
        "base_model_name_or_path": name,
        "revision": revision or None,
        "r": lora.adapter_dim,
        "lora_alpha": lora.alpha or lora.adapter_dim,
        "lora_dropout": lora.adapter_dropout,
        **targets,
        "modules_to_save": sorted(set(map(_outer_module, whole))) or None,
        "bias": "none",
        "init_lora_weights": True,
        "inference_mode": True,
    }
    if rows:  # For a list, peft finds the embeddings itself, and an output layer that is tied to them.
        ids = list(lora.trainable_tokens)
        config["trainable_token_indices"] = ids if len(rows) == 1 else {each.rpartition(".")[2]: ids for each in rows}
        adapters |= {module + ROWS_SUFFIX: values for module, values in rows.items()}
    if model.kind == "neva":  # It has no task type, so AutoPeftModel is told the class.
        config["auto_mapping"] = {"base_model_class": "LlavaForConditionalGeneration", "parent_library": "transformers"}
    tensors = {PREFIX + name: rounded(name, tensor, dtype) for name, tensor in (adapters | whole).items()}
    write_file(tensors, draft / ADAPTER_WEIGHTS)
    if isinstance(model.architecture, BertArchitecture):
        write_modules(draft, model.architecture)
    elif model.architecture.predicts_tokens:
        (draft / GENERATION_FILE).write_text(json.dumps(model.generation_config(), indent=2))
    if base is None:
        (draft / BASE_FOLDER).mkdir()
        write_hugging_face(draft / BASE_FOLDER, model)
        if not (draft / MODULES_FILE).exists():  # sentence-transformers would look for other weights here.
            _point_to_base(draft)
    save_tokenizer(model.tokenizer_backend(), draft)
    (draft / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
    if base and model.kind == "gpt" and model.architecture.predicts_tokens:
        _warn_of_other_stop_tokens(model, base)


def _warn_of_other_stop_tokens(model: Exported, base: HuggingFaceSource[Any]) -> None:
    """Name the stop tokens that the base lacks. peft reads only the base's generation config, never the adapters'."""
    ours = listed_ids(model.generation_config().get("eos_token_id"))
    if missing := [each for each in ours if each not in base.stop_ids]:
        names = first_few([printable(model.tokenizer.ids_to_text([each])) for each in missing])
        warn_once(
            f"peft takes its stop tokens from the base, so it would not stop at {names}. "
            "Load the adapters as their README.md shows, or export the merged model."
        )


def _point_to_base(folder: Path) -> None:
    """Let transformers find the base inside the folder, wherever that is moved. peft knows only the base's full path.

    The index has a name that no other tool looks for, so none mistakes the base for the trained model.
    """
    base = folder / BASE_FOLDER
    files = {name: f"{BASE_FOLDER}/{path.name}" for path in base.glob("*.safetensors") for name in open_tensors(path)}
    index = index_of(folder / f"{BASE_FOLDER}.safetensors")
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}, indent=2, sort_keys=True))
    config = read_json(base / "config.json") | {"transformers_weights": index.name}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _task_type(model: Exported) -> str | None:
    if isinstance(model.architecture, BertArchitecture):
        return encoders.task_type(model.architecture)
    return _TASK_TYPES.get(model.kind) if model.architecture.predicts_tokens else "SEQ_CLS"


def _outer_module(name: str) -> str:
    return re.sub(r"^(model|bert)\.", "", name).partition(".")[0]


def _usable_base(source: ModelSource[Any]) -> HuggingFaceSource[Any] | None:
    """Return the adapters' base if peft can load them onto it as it is."""
    base = source.bases.get(WHOLE)
    if not isinstance(base, HuggingFaceSource) or (base.path / ADAPTER_CONFIG).exists():
        return None  # transformers would apply the adapters in the base's folder.
    if base.family.kind == "gpt" and not base.family.is_exportable:
        return None  # The GPT is only a part of that folder, where its modules have other names.
    if base.family.kind == "bert" and base.architecture != source.architecture:
        return None  # Only a base's config can tell transformers the class and the labels.
    if isinstance(base.architecture, NevaArchitecture) and base.architecture.projector == "linear":
        return None  # peft saves a projector whole, and that base's has a second layer.
    has_same_weights = all(is_adapter(name) or name.startswith(_TRAINED_WHOLE) for name in source.own_tensors)
    has_same_tower = getattr(base.architecture, "vision", None) == getattr(source.architecture, "vision", None)
    return base if has_same_weights and has_same_tower else None


def _adapters(
    source: ModelSource[Any], translation: ExportLayout, is_neva: bool
) -> tuple[dict[str, LazyTensor], dict[str, Any]]:
    """Return the adapters' tensors, and the keys of peft's config that name their targets.

    Projections that share one adapter here each get its A, and their own rows of its B.
    """
    own = source.own_tensors
    tensors: dict[str, LazyTensor] = {}
    adapted = set()
    others = set()
    parameters: list[str] = []
    is_transposed = False
    for name, rule in translation.rules.items():
        ours = name.removesuffix(".weight")
        modules = _their_modules(rule, is_neva)
        if f"{ours}.lora_a" not in own:
            others |= set(modules) if name.endswith(".weight") else set()
            continue
        if rule.experts:
            module = experts.experts_module(modules[0])
            tensors |= experts.as_in_peft(ours, module, own)
            parameters.append(f"{module}.{experts.PARAMETERS[ours.rpartition('.')[2]]}")
            others |= set(modules)  # peft would read their short names as adapters of twice the rank.
            continue
        adapted |= set(modules)
        is_transposed = rule.transposed
        for module, b in zip(modules, replace(rule, transposed=False).split(own[f"{ours}.lora_b"]), strict=True):
            tensors[f"{module}.lora_A.weight"] = own[f"{ours}.lora_a"]
            tensors[f"{module}.lora_B.weight"] = translation.scaled(f"{module}.weight", b)
    # Inference servers expect short names. In NeVA those would also match the tower's layers.
    short = {each.rpartition(".")[2] for each in adapted}
    is_exact = not is_neva and short.isdisjoint(each.rpartition(".")[2] for each in others)
    targets = {"target_modules": sorted(short if is_exact else adapted), "fan_in_fan_out": is_transposed}
    return tensors, targets | ({"target_parameters": parameters} if parameters else {})


def _token_rows(
    source: ModelSource[Any], model: Exported, translation: ExportLayout, ids: Sequence[int]
) -> dict[str, LazyTensor]:
    """Compute the trained rows of the embeddings and of an untied output layer, by their modules' names in peft."""
    rows = {}
    for name, rule in translation.rules.items():
        if update := source.own_tensors.get(name.removesuffix(".weight") + TOKEN_ROWS):
            (module,) = _their_modules(rule, is_neva=model.kind == "neva")
            rows[module] = LazyTensor.of(model.weights[name].select_rows(ids) + update.whole())
    return rows


def _their_modules(rule: TensorRule, is_neva: bool) -> list[str]:
    modules = [each.rpartition(".")[0] for each in rule.sources]
    if is_neva:
        return [re.sub(r"^(model|transformer)\.", "model.language_model.", each) for each in modules]
    return modules


def _trained_whole(model: Exported, translation: ExportLayout, has_own_base: bool) -> dict[str, LazyTensor]:
    """Collect peft's `modules_to_save`, which must include a classifier's head even if the base has the same."""
    weights = model.weights
    if model.kind == "bert":
        rules = translation.rules if label_head_of(model.architecture) else {}
        return {rule.sources[0]: weights[name] for name, rule in rules.items() if name.startswith(encoders.HEAD)}
    if "reward_head.weight" in weights:
        return {"score.weight": weights["reward_head.weight"]}
    return {
        name.replace("projector.linear_fc", "model.multi_modal_projector.linear_"): tensor
        for name, tensor in weights.items()
        if name.startswith("projector.") and not has_own_base
    }
