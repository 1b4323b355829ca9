"""The tensors of a transformer layer, for one micro-batch on one rank. They follow `engine/nn/`, kernel by kernel."""

from dataclasses import dataclass, field

from isotron.configs.architecture import GPTArchitecture, Stack
from isotron.configs.model import ModelConfig
from isotron.nn.attention.fused import MAX_TILED_CHANNELS
from isotron.nn.attention.matmul import TILE_SCORES
from isotron.nn.attention.plain import MOST_KEPT_SCORES
from isotron.planning.workload import Blocks

FP32 = 4

Tensors = list[tuple[float, float]]
"""The bytes of a tensor, and how many there are of it. On the CPU, a tensor's size decides where it is allocated."""


def total(tensors: Tensors) -> float:
    return sum(size * count for size, count in tensors)


def repeated(tensors: Tensors, times: float) -> Tensors:
    return [(size, count * times) for size, count in tensors]


@dataclass(frozen=True)
class Footprint:
    kept: Tensors
    """For the backward pass."""
    working: Tensors
    """Beside those, while the layer's own backward pass runs."""
    freed: Tensors = field(default_factory=list)
    """What the forward pass makes and drops on the CPU, between the tensors that it keeps."""

    def times(self, factor: float) -> "Footprint":
        return Footprint(repeated(self.kept, factor), self.working, repeated(self.freed, factor))


def one_after_another(parts: list[Footprint]) -> Footprint:
    return Footprint(
        [tensor for part in parts for tensor in part.kept],
        max((part.working for part in parts), key=total),
        [tensor for part in parts for tensor in part.freed],
    )


@dataclass(frozen=True, kw_only=True)
class Attended:
    """What an attention is given."""

    queries: int
    keys: int
    blocks: Blocks
    is_packed: bool


@dataclass(frozen=True, kw_only=True)
class Layer:
    stack: Stack
    config: ModelConfig
    element: int
    """The bytes of a number in the run's precision."""
    on_cpu: bool
    is_frozen: bool

    def footprint(self, own: Attended, source: Attended | None, has_experts: bool) -> Footprint:
        mlp = self._expert_layer(own.queries) if has_experts else self._dense_layer(own.queries)
        parts = [self._attention("self_attention", own), mlp]
        if source is not None:
            parts.append(self._attention("cross_attention", source))
        # A norm's backward pass on the CPU makes four fp32 tensors, beside the gradient that comes in.
        is_unfused = self.on_cpu and self.stack.normalization == "rmsnorm"
        hidden = self.hidden(own.queries)
        widened = hidden / self.element * FP32
        copies = 2 * len(parts) if is_unfused and self.element < FP32 else 0
        norms = Footprint([], [(widened, 4 if is_unfused else 1)], [(widened, copies)])
        # Each part's output, which a bias and dropout each copy before it joins the residual.
        outputs = 1 + self.stack.bias + (3 if self.config.hidden_dropout else 0)
        layer = one_after_another([*parts, norms])
        return Footprint(layer.kept, [*layer.working, (hidden, 2)], [*layer.freed, (hidden, outputs * len(parts))])

    def hidden(self, tokens: int) -> float:
        """The bytes of the hidden states between two layers."""
        ranks = self.config.tensor_model_parallel_size if self.config.sequence_parallel else 1
        return self._bytes(tokens, self.stack.hidden_size) / ranks

    @property
    def _is_rotated(self) -> bool:
        return getattr(self.stack, "position_embedding_type", None) == "rope"

    @property
    def _is_capped(self) -> bool:
        return getattr(self.stack, "attn_logit_softcapping", None) is not None

    def _bytes(self, tokens: int, width: float) -> float:
        return tokens / self.config.context_parallel_size * width * self.element

    def _is_adapted(self, module: str) -> bool:
        lora = self.config.peft.lora
        return lora is not None and module in lora.module_names

    def _linear(self, module: str, tokens: int, inputs: float) -> Tensors:
        """A frozen linear layer has no use for its input, unless it has an adapter."""
        lora = self.config.peft.lora
        if lora is None or not self._is_adapted(module):
            return [] if self.is_frozen else [(inputs, 1)]
        return [(inputs, 1), (self._bytes(tokens, lora.adapter_dim), 1)]

    def _dropped(self, module: str, outputs: float) -> Tensors:
        """A bias, or an adapter's update, is added out of place."""
        return [(outputs, self.stack.bias + 2 * self._is_adapted(module))]

    def _norms(self, tokens: int) -> Tensors:
        """Around attention or an MLP. Each keeps its input."""
        count = 2 if getattr(self.stack, "sublayer_norms", None) == "both" else 1
        return [(self.hidden(tokens), count * self._tensors_per_norm)]

    @property
    def _tensors_per_norm(self) -> int:
        """For its weight's gradient, a zero-centred norm also keeps what it has normalised."""
        return 2 if getattr(self.stack, "layernorm_zero_centered_gamma", False) and not self.is_frozen else 1

    def _first_linear(self, module: str, tokens: int) -> Tensors:
        is_gathered = self.on_cpu and not self.is_frozen  # On a GPU, the backward pass gathers the sequence again.
        inputs = self._bytes(tokens, self.stack.hidden_size) if is_gathered else self.hidden(tokens)
        return self._linear(module, tokens, inputs)

    def _dense_layer(self, tokens: int) -> Footprint:
        around = Footprint(self._norms(tokens) + self._first_linear("mlp.linear_fc1", tokens), [])
        return one_after_another([around, self._mlp("mlp", tokens, self.stack.ffn_hidden_size)])

    def _expert_layer(self, tokens: int) -> Footprint:
        """Expert ranks are taken to receive as many tokens as they send."""
        stack = self.stack
        assert isinstance(stack, GPTArchitecture)
        assert stack.num_moe_experts is not None
        assert stack.moe_ffn_hidden_size is not None
        widening = FP32 / self.element
        router: Tensors = [(self._bytes(tokens, stack.num_moe_experts) * widening, 3)]
        if not self.is_frozen:
            router.append((self._bytes(tokens, stack.hidden_size) * widening, 1))

        choices = tokens * stack.moe_router_topk
        routed = self._bytes(choices, stack.hidden_size)
        inner = self._bytes(choices, stack.moe_ffn_hidden_size / self.config.tensor_model_parallel_size)
        experts = self._mlp("mlp.experts", choices, stack.moe_ffn_hidden_size)
        # The router's weights multiply the activations, which are kept for their gradient.
        kept = [*self._linear("mlp.experts.linear_fc1", choices, routed), (inner, 1), *experts.kept]
        # Each way, an exchange and a sort by expert each copy the tokens.
        copies = 1 if self.config.expert_model_parallel_size == 1 else 5
        parts = [
            Footprint(self._norms(tokens) + router, []),
            Footprint(kept, [*experts.working, (routed, 2)], [*experts.freed, (routed, copies)]),
        ]
        if stack.moe_shared_expert_intermediate_size:
            is_routers_input = widening == 1 and not self.is_frozen and not self.config.sequence_parallel
            inputs = [] if is_routers_input else self._first_linear("mlp.shared_experts.linear_fc1", tokens)
            parts.append(Footprint([*inputs, (self.hidden(tokens), stack.moe_shared_expert_gate)], []))
            parts.append(self._mlp("mlp.shared_experts", tokens, stack.moe_shared_expert_intermediate_size))
        return one_after_another(parts)

    def _mlp(self, name: str, tokens: int, width: int) -> Footprint:
        """From the output of its first linear layer on."""
        stack = self.stack
        inner = self._bytes(tokens, width / self.config.tensor_model_parallel_size)
        first = 2 * inner if stack.is_gated else inner
        kept = self._linear(f"{name}.linear_fc2", tokens, inner)
        if stack.activation != "relu" or self.is_frozen:  # ReLU keeps its output, which the next layer keeps too.
            kept.append((first, 1))
        if stack.is_gated and stack.activation != "swiglu":
            kept.append((inner, 2))
        freed = self._dropped(f"{name}.linear_fc1", first) + self._dropped(f"{name}.linear_fc2", self.hidden(tokens))
        if self.is_frozen and not self._is_adapted(f"{name}.linear_fc2"):
            freed.append((inner, 1))
        return Footprint(kept, [(first, 1), (inner, 2 if self.on_cpu and stack.is_gated else 1)], freed)

    def _attention(self, name: str, given: Attended) -> Footprint:
        stack = self.stack
        config = self.config
        heads = stack.num_attention_heads / config.tensor_model_parallel_size
        groups = stack.num_query_groups / config.tensor_model_parallel_size
        query = self._bytes(given.queries, heads * stack.kv_channels)
        key = self._bytes(given.keys, groups * stack.kv_channels)
        first = f"{name}.linear_qkv" if name == "self_attention" else f"{name}.linear_q"
        kept = self._norms(given.queries) + self._first_linear(first, given.queries)
        projection = self._linear(f"{name}.linear_proj", given.queries, query)
        if getattr(stack, "qk_layernorm_across_heads", False):  # In plain fp32 code.
            kept += [(size * FP32 / self.element, 1 if self.is_frozen else 2) for size in (query, key)]
        elif getattr(stack, "qk_layernorm", False):
            kept += [(size, self._tensors_per_norm) for size in (query, key)]
        key *= config.context_parallel_size  # Context ranks gather all keys and values.
        has_bias = name == "self_attention" and getattr(stack, "position_embedding_type", None) == "relative"

        if not self.on_cpu and stack.kv_channels <= MAX_TILED_CHANNELS:
            # A fused kernel's output is the very tensor that the projection keeps.
            core = Footprint([(query, 1 if projection else 2), (key, 2)], [(query, 4), (key, 2)])
        elif self._is_capped or (config.attention_dropout and (self.on_cpu or config.exact_attention_dropout)):
            core = self._core_in_products(given, query, key, heads)
        elif self.on_cpu:
            core = self._cpu_core(given, query, key, heads, has_bias, output_is_kept=bool(projection))
        else:
            scores = self._scores(given, heads) if has_bias else []
            core = Footprint([(query, 4), *_sized(scores, self.element)], [(query, 3)])
        if config.activations_checkpoint_granularity == "selective":
            core = Footprint([(query, 1), (key, 2)], core.kept + core.working)
        freed = self._dropped(first, query + 2 * key) + core.freed
        if self._is_rotated:
            freed += [(query, 2), (key, 2)]
        return Footprint(kept + projection + core.kept, core.working, freed)

    def _core_in_products(self, given: Attended, query: float, key: float, heads: float) -> Footprint:
        """A short block keeps its probabilities, and what dropout and a cap make. A long one has a tile at a time."""
        has_dropout = self.config.attention_dropout > 0
        context = self.config.context_parallel_size
        kept: Tensors = [(key, 2) if self._is_rotated else (query + 2 * key, 1)]
        freed: Tensors = []
        largest = 0.0
        for (queries, keys), count in given.blocks.items():
            scores = queries * keys * heads / context
            kept.append((query * queries / max(given.queries, 1), count))
            if queries * keys / context <= MOST_KEPT_SCORES:
                kept.append((scores * self.element, (1 + has_dropout + self._is_capped) * count))
                # The products and their masked sum, the draws, and the scores on either side of a cap's tanh.
                freed.append((scores * self.element, (2 + has_dropout + 2 * self._is_capped) * count))
            else:
                scores = min(scores, TILE_SCORES["cpu" if self.on_cpu else "cuda"])
            largest = max(largest, scores)
        return Footprint(kept, [(largest * self.element, 5), (query + 2 * key, 2)], freed)

    def _cpu_core(
        self, given: Attended, query: float, key: float, heads: float, has_bias: bool, output_is_kept: bool
    ) -> Footprint:
        """Size attention without dropout on the CPU, where each block takes the way that is fastest for it."""
        is_rotated = self._is_rotated
        is_grouped = self.stack.num_query_groups < self.stack.num_attention_heads
        is_masked = has_bias or not given.is_packed or isinstance(self.stack, GPTArchitecture)
        widening = FP32 / self.element
        kept: Tensors = []
        freed: Tensors = []
        workings: list[Tensors] = [[]]
        share_in_place = 0.0
        for ((queries, keys), count), (scores, calls) in zip(
            given.blocks.items(), self._scores(given, heads), strict=True
        ):
            share = count * queries / max(given.queries, 1)
            own_query = query * share / calls
            is_short = queries * keys / self.config.context_parallel_size <= MOST_KEPT_SCORES
            if is_short and (has_bias or self.element < FP32):
                share_in_place += share
                kept += [(own_query, calls), (scores * self.element, calls)]
                workings.append([(scores * self.element, 3)])
                freed.append((scores * self.element, calls * (1 + is_masked)))  # The products, and their masked sum.
            elif has_bias:  # torch's math kernel works in fp32.
                kept += [(own_query * widening, 3 * calls), (scores * FP32, calls)]
                workings.append([(scores * FP32, 2)])
                freed.append((scores * FP32, calls))
            elif self.element < FP32:
                kept += [(own_query * widening, 2 * calls), (key * share / calls * widening, 2 * calls)]
            else:
                share_in_place += share
                kept.append((query, share if is_rotated or is_grouped else 0))
                # A packed row's outputs are joined into one tensor, which the projection keeps anyway.
                (freed if given.is_packed and output_is_kept else kept).append((own_query, calls))
        # Without RoPE, keys and values are views, and so keep all of the projection's output.
        kept.append((key, 2 * share_in_place) if is_rotated else (query + 2 * key, share_in_place))
        freed.append((query + 2 * key, is_rotated))
        return Footprint(kept, [*max(workings, key=total), (query + 2 * key, 2)], freed)

    def _scores(self, given: Attended, heads: float) -> Tensors:
        """For each kind of block, the scores of a call and the number of calls. Padded rows take one call."""
        per_pair = heads / self.config.context_parallel_size
        return [
            (queries * keys * per_pair, count) if given.is_packed else (queries * keys * per_pair * count, 1)
            for (queries, keys), count in given.blocks.items()
        ]


def _sized(elements: Tensors, element: int) -> Tensors:
    return [(size * element, count) for size, count in elements]
