"""The shape of a BERT."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from isotron.configs.architecture.common import DERIVED, Architecture, LayerSettings, Options, Stack
from isotron.configs.limits import Positions, Vocabulary, Width
from isotron.configs.section import Count, NonNegativeInt, Positive, Section

ProblemType = Literal["single_label_classification", "multi_label_classification", "regression"]
Pooling = Literal["mean", "cls", "max", "lasttoken"]
Similarity = Literal["cosine", "dot", "euclidean", "manhattan"]
ScoreActivation = Literal["Identity", "Sigmoid", "Tanh", "ReLU", "Softplus", "LogSigmoid", "Softmax"]
PoolerActivation = Literal["tanh", "gelu", "gelu-tanh", "relu", "squared-relu", "silu"]

QUERY_PROMPT = "query"
DOCUMENT_PROMPTS = ("document", "passage", "corpus")


@dataclass(frozen=True, kw_only=True)
class BertHead(Section):
    """A task's head, which replaces the masked-word head and is saved with the model."""

    task: Literal["classify", "tag", "embed"] = "classify"
    labels: tuple[str, ...] = ()
    """A name for each output of a classifier or a tagger."""
    problem_type: ProblemType | None = None
    """A classifier's problem type. transformers' models often leave it unset."""
    vector_labels: bool | None = None
    """The form of multi-label records: True for a number per label, False for a list of labels, None if unknown."""
    pooling: Pooling = "mean"
    normalize: bool = False
    max_seq_length: Count | None = None
    """The length at which texts are truncated, if that is below the position limit."""
    truncation_method: Literal["right", "left"] = "right"
    similarity_fn_name: Similarity = "cosine"
    prompts: dict[str, str] = field(default_factory=dict)
    """Texts that go before an input, by name, as in sentence-transformers."""
    default_prompt_name: str | None = None
    include_prompt: bool = True
    """Pools a prompt's tokens together with the text's."""
    activation: ScoreActivation | None = None
    """The last step of an imported CrossEncoder, if that is not `usual_activation`."""

    @property
    def default_prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name or "", "")

    @property
    def query_prompt(self) -> str:
        return self._role_prompt(QUERY_PROMPT)

    @property
    def document_prompt(self) -> str:
        return self._role_prompt(*DOCUMENT_PROMPTS)

    def _role_prompt(self, *names: str) -> str:
        """Return the first named prompt that is set. A model with no query or document prompt uses its default."""
        if not any(map(self.prompts.get, (QUERY_PROMPT, *DOCUMENT_PROMPTS))):
            return self.default_prompt
        return next(filter(None, map(self.prompts.get, names)), "")

    @property
    def usual_activation(self) -> ScoreActivation:
        """The default activation: a sigmoid for a single output that was trained as a probability, and else none."""
        return "Sigmoid" if len(self.labels) == 1 and self.problem_type == "multi_label_classification" else "Identity"

    def problems(self) -> Iterator[str]:
        name = self.default_prompt_name
        if name is not None and name not in (*self.prompts, QUERY_PROMPT, DOCUMENT_PROMPTS[0]):
            yield f"model.default_prompt_name is {name!r}, but model.prompts has {', '.join(self.prompts) or 'none'}."


@dataclass(frozen=True, kw_only=True)
class BertArchitecture(Stack, Architecture):
    share_embeddings_and_output_weights: bool = True
    transformer_block_type: Literal["pre_ln", "post_ln"] = "pre_ln"
    num_tokentypes: Vocabulary | Literal[0] = 2
    lm_head_activation: Literal["gelu"] | None = None
    """The masked-word head's activation, if it is not the stack's. NeMo's head always has the exact GELU."""
    bert_binary_head: bool = field(default=True, metadata=DERIVED)
    post_ln_final_norm: bool = field(default=False, metadata=DERIVED)
    """NeMo's mcore BERT ends with a norm even if each layer does."""
    add_lm_head: bool = field(default=True, metadata=DERIVED)
    add_pooler: bool = field(default=False, metadata=DERIVED)
    """Adds a pooler even without the sentence head."""
    position_offset: NonNegativeInt = field(default=0, metadata=DERIVED)
    """The row of the first position. RoBERTa's come after its padding token's."""
    head: BertHead | None = field(default=None, metadata=DERIVED)

    relative_attention_num_buckets: Width | None = field(default=None, metadata=DERIVED)
    """Adds T5's attention bias to the learnt positions, as MPNet does. All layers share it."""
    relative_attention_max_distance: ClassVar[int] = 128
    rotary_base: Positive | None = field(default=None, metadata=DERIVED)
    """Replaces the learnt positions by RoPE."""
    window_size: Positions | None = field(default=None, metadata=DERIVED)
    window_attn_skip_freq: tuple[Literal[0, 1], ...] | None = field(default=None, metadata=DERIVED)
    """Marks the layers that have the window. None means all."""
    window_rotary_base: Positive | None = field(default=None, metadata=DERIVED)
    first_norm_in_embeddings: bool = field(default=False, metadata=DERIVED)
    """Moves a pre-LN stack's first norm to the embeddings, so that it normalizes the residual too."""
    mlp_bias: bool | None = field(default=None, metadata=DERIVED)
    """None follows `bias`."""
    norm_bias: bool = field(default=True, metadata=DERIVED)
    output_bias: bool = field(default=True, metadata=DERIVED)
    attention_output_dropout: Literal["hidden", "attention", "none"] = field(default="hidden", metadata=DERIVED)
    """The dropout on attention's output: `hidden_dropout`, `attention_dropout` or none."""
    drops_inside_mlp: bool = field(default=False, metadata=DERIVED)
    """Applies the hidden dropout before the MLP's second linear layer, and not after it."""

    classifier_pooling: Literal["cls", "mean"] = field(default="cls", metadata=DERIVED)
    pooler_activation: PoolerActivation = field(default="tanh", metadata=DERIVED)
    pooler_bias: bool = field(default=True, metadata=DERIVED)
    pooler_dropout: bool = field(default=False, metadata=DERIVED)
    """Applies a classifier's dropout before its pooler, as well as after it."""
    pooler_in_every_head: bool = field(default=False, metadata=DERIVED)
    """True if the pooler ends with a norm and also feeds the tagger and the masked-word head, as in ModernBERT."""

    @property
    def layers(self) -> list[LayerSettings]:
        marks = self.window_attn_skip_freq or (1,) * self.num_layers
        return [
            LayerSettings(
                window_size=self.window_size if is_local else None,
                rotary_base=(self.window_rotary_base if is_local else None) or self.rotary_base,
                has_input_norm=index > 0 or not self.first_norm_in_embeddings,
            )
            for index, is_local in enumerate(marks)
        ]

    @property
    def has_relative_bias(self) -> bool:
        return self.relative_attention_num_buckets is not None

    @property
    def has_learned_positions(self) -> bool:
        return self.rotary_base is None

    @property
    def has_embedding_norm(self) -> bool:
        return self.transformer_block_type == "post_ln" or self.first_norm_in_embeddings

    @property
    def has_mlp_bias(self) -> bool:
        return self.bias if self.mlp_bias is None else self.mlp_bias

    @property
    def has_norm_bias(self) -> bool:
        return self.norm_bias and super().has_norm_bias

    @property
    def has_labels(self) -> bool:
        """True for a classifier or a tagger."""
        return self.head is not None and self.head.task != "embed"

    @property
    def has_pooler(self) -> bool:
        if self.pooler_in_every_head:
            return self.add_lm_head or self.has_labels
        return self.add_pooler or self.bert_binary_head

    @property
    def predicts_tokens(self) -> bool:
        return self.add_lm_head

    @property
    def has_task_head(self) -> bool:
        return self.head is not None

    @property
    def position_limit(self) -> int:
        return self.max_position_embeddings - self.position_offset

    @property
    def has_tied_output(self) -> bool:
        return self.share_embeddings_and_output_weights

    def stacks(self) -> dict[str, Stack]:
        return {"model": self}

    def problems(self) -> Iterator[str]:
        yield from Architecture.problems(self)
        yield from self.head.problems() if self.head else ()
        if self.bert_binary_head and self.num_tokentypes < 2:
            yield "model.bert_binary_head needs model.num_tokentypes of 2 or more. Set it to false."
        marks = self.window_attn_skip_freq
        if marks is not None and len(marks) != self.num_layers:
            yield f"model.window_attn_skip_freq has {len(marks)} entries, but the model has {self.num_layers} layers."
        if self.rotary_base and self.kv_channels % 2:
            yield f"RoPE rotates pairs of channels, but model.kv_channels is {self.kv_channels}."


@dataclass(frozen=True, kw_only=True)
class BertOptions(Options):
    bert_binary_head: bool | None = None
