"""The models. Each says what its network is and what data feeds it; the base class does the rest."""

from isotron.models.gpt import MegatronGPTModel

__all__ = ["MegatronGPTModel"]
