"""Exports a NeVA as transformers' LLaVA, with a processor that prepares prompts and images as training did."""

import re
from typing import Any

import torch

from isotron.configs.vision import NevaArchitecture
from isotron.convert.hf.architectures.llava import LANGUAGE_MODELS
from isotron.convert.lazy import Box, LazyTensor, stacked_rows
from isotron.data.text.chat.built_in import llava_source
from isotron.data.text.chat.conversation import PLACEHOLDER
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError


def as_llava(
    architecture: NevaArchitecture,
    language_config: dict[str, Any],
    language: dict[str, LazyTensor],
    weights: dict[str, LazyTensor],
    tokenizer: Tokenizer,
) -> tuple[dict[str, Any], dict[str, LazyTensor], Any]:
    """Build LLaVA's config, tensors and processor around the exported language model."""
    vision = architecture.vision
    if (model_type := language_config["model_type"]) not in LANGUAGE_MODELS:
        raise IsotronError(
            f"This NeVA's language model is a {model_type}, but Isotron exports a LLaVA only with "
            f"{', '.join(LANGUAGE_MODELS)}. `--format isotron` can hold it."
        )
    if vision.class_token_length > 1:
        raise IsotronError(
            f"transformers' LLaVA leaves out one leading feature or none, not {vision.class_token_length}."
        )
    strategy = "default" if vision.class_token_length else "full"
    processor = _processor(architecture, tokenizer, strategy)
    image_token = processor.tokenizer.convert_tokens_to_ids(PLACEHOLDER)

    if "transformer.wte.weight" in language:  # LLaVA can tie only embeddings that have Llama's name.
        language = {"lm_head.weight": language["transformer.wte.weight"], **language}
        language_config = language_config | {"tie_word_embeddings": False}
    tensors = {f"language_model.{re.sub('^transformer', 'model', name)}": tensor for name, tensor in language.items()}
    # The placeholder needs a row. The mean of the other rows can never have the highest logit.
    vocab_size = max(architecture.vocab_size, image_token + 1)
    for name, rows in tensors.items():
        if name.endswith(("embed_tokens.weight", "wte.weight", "lm_head.weight")):
            mean = torch.stack([rows.read(box).sum(0) for box in rows.blocks()]).sum(0) / rows.shape[0]
            tensors[name] = stacked_rows([rows, LazyTensor.of(mean.expand(vocab_size - rows.shape[0], -1))])

    size = architecture.hidden_size
    identity = {
        "projector.linear_fc2.weight": LazyTensor(torch.Size([size, size]), torch.float32, _part_of_identity),
        "projector.linear_fc2.bias": LazyTensor.filled([size], 0),
    }
    for name, tensor in (identity | weights).items():
        if name.startswith("projector."):
            tensors[name.replace("projector.linear_fc", "multi_modal_projector.linear_")] = tensor
        elif name.startswith("vision_tower."):
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensor
    config = {
        "model_type": "llava",
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": language_config | {"vocab_size": vocab_size},
        "vision_config": vision.tower_config().to_diff_dict(),
        "tie_word_embeddings": language_config["tie_word_embeddings"],
        "image_token_index": image_token,
        "image_seq_length": vision.num_tokens,
        "projector_hidden_act": "linear" if architecture.projector == "linear" else "gelu",
        "vision_feature_layer": vision.select_layer,
        "vision_feature_select_strategy": strategy,
    }
    return config, tensors, processor


def _part_of_identity(box: Box) -> torch.Tensor:
    rows, columns = (torch.arange(side.start, side.stop) for side in box)
    return (rows[:, None] == columns).float()


def _processor(architecture: NevaArchitecture, tokenizer: Tokenizer, strategy: str) -> Any:
    import transformers

    vision = architecture.vision
    backend = tokenizer.backend
    square = {"height": vision.image_size, "width": vision.image_size}
    images = transformers.LlavaImageProcessorPil(
        do_pad=architecture.image_aspect_ratio == "pad",
        size={"shortest_edge": vision.image_size} if vision.center_crop else square,
        do_center_crop=vision.center_crop,
        crop_size=square,
        image_mean=vision.image_mean,
        image_std=vision.image_std,
        resample=vision.resample,
    )
    backend.chat_template = llava_source(tokenizer, architecture.conv_template) or backend.chat_template
    backend.add_tokens([PLACEHOLDER], special_tokens=True)
    return transformers.LlavaProcessor(
        images,
        backend,
        patch_size=vision.patch_size,
        vision_feature_select_strategy=strategy,
        num_additional_image_tokens=int(vision.has_class_token),
        chat_template=backend.chat_template,
    )
