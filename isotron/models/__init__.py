"""The models. Each says what its network is and what data feeds it; the base class does the rest."""

from isotron.models.bert import MegatronBertModel
from isotron.models.encoder_decoder import MegatronLMEncoderDecoderModel, MegatronT5Model
from isotron.models.gpt import MegatronGPTModel
from isotron.models.neva import MegatronNevaModel

__all__ = [
    "MegatronBertModel",
    "MegatronGPTModel",
    "MegatronLMEncoderDecoderModel",
    "MegatronNevaModel",
    "MegatronT5Model",
]
