"""A GPT with a transformers vision tower and a projector on its first stage."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from isotron.configs.vision import NevaArchitecture
from isotron.data.batching.micro_batches import MicroBatch
from isotron.nn.layers import Stage
from isotron.nn.networks.gpt import GPTNetwork
from isotron.parallel import mcore


class NevaNetwork(GPTNetwork):
    def __init__(self, architecture: NevaArchitecture, stage: Stage, freeze_language: bool, freeze_tower: bool) -> None:
        super().__init__(architecture, stage)
        self.requires_grad_(not freeze_language)
        if not self.pre_process:
            return
        from transformers import AutoModel

        self._vision = vision = architecture.vision
        self.vision_tower = AutoModel.from_config(vision.tower_config()).requires_grad_(False)
        # The layers above the selected one are kept only so that the tower can be exported whole.
        for part in self._tower_parts():
            part.requires_grad_(not freeze_tower)
        config = replace(self.config, sequence_parallel=False)  # Every tensor rank has all of the images.
        self.projector = Projector(config, vision.hidden_size, architecture.projector == "mlp2x_gelu", self.tp_group)

    def optional_parameters(self) -> list[nn.Parameter]:
        return [*self.vision_tower.parameters(), *self.projector.parameters()] if self.pre_process else []

    def embed(self, batch: MicroBatch) -> Tensor:
        rows = batch.rows
        hidden = self.embedding(rows.tokens, rows.positions)
        if rows.image_features is None:
            return hidden
        assert batch.pixels is not None
        # A context rank runs all of the images, whatever its columns, which keeps the ranks' graphs alike.
        features = nn.functional.embedding(rows.image_features.clamp(min=0), self._image_features(batch.pixels))
        if self.embedding.add_position_embedding:
            features = features + self.embedding.position_embeddings(rows.positions)
        is_image = self._like_hidden_states(rows.image_features[..., None]) >= 0
        return torch.where(is_image, self._like_hidden_states(features), hidden)

    def _image_features(self, pixels: Tensor) -> Tensor:
        """Return `[features of all images, hidden]`."""
        hidden = pixels.to(self.projector.linear_fc1.weight.dtype)
        for part in self._tower_parts():
            hidden = part(hidden, None) if hasattr(part, "self_attn") else part(hidden)
        return self.projector(hidden[:, self._vision.class_token_length :].contiguous()).flatten(0, 1)

    def _tower_parts(self) -> list[nn.Module]:
        tower = self.vision_tower
        first = [tower.embeddings, tower.pre_layrnorm] if self._vision.has_class_token else [tower.embeddings]
        return [*first, *tower.encoder.layers[: self._vision.layers_used]]


class Projector(nn.Module):
    """Maps image features to embeddings. megatron-core's projector adds a shard of its bias to a whole output."""

    def __init__(self, config: Any, input_size: int, has_two_layers: bool, group: Any) -> None:
        super().__init__()
        layers = mcore.tensor_parallel
        size = config.hidden_size
        shared = {"config": config, "init_method": None, "bias": True, "skip_bias_add": False, "tp_group": group}
        self.linear_fc1 = layers.ColumnParallelLinear(input_size, size, gather_output=not has_two_layers, **shared)
        self.linear_fc2 = (
            layers.RowParallelLinear(size, size, input_is_parallel=True, **shared) if has_two_layers else None
        )

    def forward(self, features: Tensor) -> Tensor:
        hidden, _ = self.linear_fc1(features)
        return hidden if self.linear_fc2 is None else self.linear_fc2(nn.functional.gelu(hidden))[0]
