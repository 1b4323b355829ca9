"""NeVA's keys: the vision tower, the projector, and conversations about images."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from isotron.configs.architecture import DERIVED, GPTArchitecture, Options
from isotron.configs.data import (
    DEFAULT_MAX_SEQ_LENGTH,
    SPLITS,
    ChatReading,
    DataConfig,
    Overlong,
    Split,
    two_validation_sets,
)
from isotron.configs.limits import Heads, ImageSide, Layers, MLPWidth, Width
from isotron.configs.predictions import PredictionConfig
from isotron.configs.section import Count, NonNegativeInt, Positive, Section

ConversationTemplate = Literal["auto", "plain", "v1", "llama_2", "llama_3", "nvgpt", "nv_dpo"]
AspectRatio = Literal["square", "pad"]
ProjectorType = Literal["linear", "mlp2x_gelu"]

TOWER_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("image_size", "patch_size", "hidden_act", "layer_norm_eps"),
)
_DEFAULT_HELD_OUT = 0.02


@dataclass(frozen=True, kw_only=True)
class VisionArchitecture(Section):
    """A vision tower under transformers' config names, and its image preprocessing. The default is tiny."""

    model_type: Literal["siglip_vision_model", "clip_vision_model"] = "siglip_vision_model"
    hidden_size: Width = 32
    intermediate_size: MLPWidth = 64
    num_hidden_layers: Layers = 2
    num_attention_heads: Heads = 2
    image_size: ImageSide = 32
    patch_size: Count = 16
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: Positive = 1e-6
    vision_use_head: bool = False
    select_layer: Annotated[int, Field(strict=True)] = -2
    """The layer whose output is projected: 0 is the embeddings, and -1 the last layer."""
    class_token_length: NonNegativeInt = 0
    """The number of leading features that are dropped."""
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[Positive, Positive, Positive] = (0.5, 0.5, 0.5)
    resample: Literal[0, 1, 2, 3, 4, 5] = 3
    center_crop: bool = False

    @property
    def has_class_token(self) -> bool:
        return self.model_type == "clip_vision_model"

    @property
    def num_tokens(self) -> int:
        return (self.image_size // self.patch_size) ** 2 + self.has_class_token - self.class_token_length

    @property
    def layers_used(self) -> int:
        return self.select_layer % (self.num_hidden_layers + 1)

    def tower_config(self) -> Any:
        from transformers import AutoConfig

        names = (*TOWER_FIELDS, *(() if self.has_class_token else ("vision_use_head",)))
        return AutoConfig.for_model(self.model_type, **{name: asdict(self)[name] for name in names})

    def problems(self) -> Iterator[str]:
        if not -self.num_hidden_layers - 1 <= self.select_layer <= self.num_hidden_layers:
            yield f"vision_select_layer is {self.select_layer}, but the tower has {self.num_hidden_layers} layers."
        if self.hidden_size % self.num_attention_heads:
            yield "model.vision.hidden_size must be a multiple of model.vision.num_attention_heads."
        if self.num_tokens < 1 or self.patch_size > self.image_size:
            yield "The tower gives no features. Check class_token_length, image_size and patch_size."
        if self.hidden_act != VisionArchitecture.hidden_act:  # The import takes seconds, and the default is known.
            from transformers.activations import ACT2FN

            if self.hidden_act not in ACT2FN:
                yield f"model.vision.hidden_act is {self.hidden_act!r}, which transformers does not know."


@dataclass(frozen=True, kw_only=True)
class NevaArchitecture(GPTArchitecture):
    """A GPT with a vision tower. It also records the format of its prompts and images, which generation repeats."""

    vision: VisionArchitecture = VisionArchitecture()
    projector: ProjectorType = field(default="linear", metadata=DERIVED)
    conv_template: ConversationTemplate = field(default="auto", metadata=DERIVED)
    image_aspect_ratio: AspectRatio = field(default="square", metadata=DERIVED)

    @property
    def language(self) -> GPTArchitecture:
        return GPTArchitecture(**{key.name: getattr(self, key.name) for key in fields(GPTArchitecture)})

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        if not self.predicts_tokens:
            yield "model.mm_cfg.llm.from_pretrained has a head, as a reward model does, and predicts no tokens."
        yield from self.vision.problems()


@dataclass(frozen=True, kw_only=True)
class PretrainedPart(Section):
    from_pretrained: str | None = None
    freeze: bool = True


@dataclass(frozen=True, kw_only=True)
class VisionEncoder(PretrainedPart):
    vision_select_layer: Annotated[int, Field(strict=True)] | None = None
    class_token_length: NonNegativeInt | None = None


@dataclass(frozen=True, kw_only=True)
class MultimodalConfig(Section):
    llm: PretrainedPart = PretrainedPart()
    vision_encoder: VisionEncoder = VisionEncoder()
    mm_mlp_adapter_type: ProjectorType | None = None


@dataclass(frozen=True, kw_only=True)
class NevaOptions(Options):
    mm_cfg: MultimodalConfig = MultimodalConfig()

    @property
    def names_pretrained_parts(self) -> bool:
        return bool(self.mm_cfg.llm.from_pretrained or self.mm_cfg.vision_encoder.from_pretrained)


@dataclass(frozen=True, kw_only=True)
class NevaData(DataConfig, ChatReading):
    data_path: str | None = None
    validation_data_path: str | None = None
    test_data_path: str | None = None
    image_folder: str | None = None
    max_seq_length: Count | None = None
    on_overlong: Overlong = "truncate"
    shuffle: bool = True
    conv_template: ConversationTemplate | None = None
    image_aspect_ratio: AspectRatio | None = None
    validation_ds: PredictionConfig = PredictionConfig()
    test_ds: PredictionConfig = PredictionConfig()

    def path(self, split: Split) -> str | None:
        return {"train": self.data_path, "validation": self.validation_data_path, "test": self.test_data_path}[split]

    @property
    def held_out_fraction(self) -> float:
        if self.validation_fraction is None:
            return 0 if self.validation_data_path else _DEFAULT_HELD_OUT
        return self.validation_fraction

    @property
    def is_built_in(self) -> bool:
        return not (self.data_path or self.validation_data_path or self.test_data_path)

    @property
    def sequence_length(self) -> int:
        return self.max_seq_length or DEFAULT_MAX_SEQ_LENGTH

    def keys_for(self, split: Split) -> str:
        return "model.data.data_path" if split == "train" else f"model.data.{split}_data_path"

    def keys_naming(self, files: Mapping[Split, str], is_training: bool) -> dict[str, Any]:
        paths = {self.keys_for(split).removeprefix("model.data."): name for split, name in files.items()}
        # The folder of these files has no images.
        named = next(filter(None, map(self.path, SPLITS)), "")
        folder = {"image_folder": self.image_folder or str(Path(named).parent)}
        return super().keys_naming(files, is_training) | paths | folder

    def problems(self) -> Iterator[str]:
        yield from ChatReading.problems(self)
        if self.validation_fraction and self.validation_data_path:
            yield two_validation_sets("validation_data_path")
