"""Opens a .nemo archive as a model, with the base or the parts that it leaves out."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from isotron.configs.architecture import Architecture, parse_architecture
from isotron.configs.peft import is_adapter
from isotron.convert.adapters import Adapter, as_lora
from isotron.convert.lazy import LazyTensor
from isotron.convert.location import CONFIG_FILE, Location, locate_neighbour
from isotron.convert.nemo.archive import Archive
from isotron.convert.nemo.config import KeyGroup, NemoConfig
from isotron.convert.nemo.tokenizer import read_tokenizer, remember_formatting, with_bert_tokens
from isotron.convert.nemo.weights import read_weights
from isotron.convert.saved_model import LANGUAGE, PART_KINDS, TOWER, WHOLE, Description
from isotron.convert.stored import SCHEMAS, A, ModelSource, Opener, fingerprint_of
from isotron.convert.tensors import StoredTensors
from isotron.convert.weight_shapes import weight_shapes
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, first_few, raise_problems

_EMBEDDINGS = "embedding.word_embeddings.weight"
_POSITIONS = "embedding.position_embeddings.weight"
_TOKEN_TYPES = "embedding.tokentype_embeddings.weight"


class NemoSource(ModelSource[A]):
    def __init__(
        self, location: Location, open_other: Opener, given_bases: Mapping[str, ModelSource[Any]] | None
    ) -> None:
        super().__init__(location)
        self._open_other = open_other
        self._given_bases = given_bases or {}
        self._archive = Archive(location.with_files("*"), may_link_out=location.download is not None)
        self._config = config = NemoConfig(self._archive.mapping(CONFIG_FILE), self.name)
        values = config.architecture()
        raise_problems(f"The config of {self.name} has unsupported settings", config.problems)
        stacks = dict(zip(config.stacks(), self._parsed(values).stacks().values(), strict=True))
        self._tensors = read_weights(self._archive, config, stacks)
        self._add_implied_weights()

        architecture = self._parsed(values | self._keys_from_weights())
        self._require_fit(architecture)
        if config.kind != "neva" and WHOLE in self.bases:  # The base defines the model, as for our own adapters.
            architecture = self.bases[WHOLE].architecture
        self.description = Description(config.kind, asdict(architecture), self._convert_adapters(architecture))

    @property
    def is_megatron_legacy(self) -> bool:
        return any(keys.get("megatron_legacy") for keys in self._config.stacks().values())

    @property
    def dropout(self) -> dict[str, float]:
        keys = next(iter(self._config.stacks().values()))
        stated = {name: keys.get(name) for name in ("hidden_dropout", "attention_dropout")}
        return {name: float(value) for name, value in stated.items() if isinstance(value, int | float)}

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint_of([*self._archive.digests(), *(base.fingerprint for base in self.bases.values())])

    @property
    def own_tensors(self) -> StoredTensors:
        return StoredTensors(self.name, self._tensors)

    @cached_property
    def bases(self) -> Mapping[str, ModelSource[Any]]:
        config = self._config
        has_language = _EMBEDDINGS in self._tensors
        has_adapters = any(map(is_adapter, self._tensors))
        if config.kind != "neva":
            return {WHOLE: self._base(WHOLE, config, "restore_from_path")} if has_adapters and not has_language else {}
        if not has_language and (WHOLE in self._given_bases or config.get("restore_from_path")):
            return {WHOLE: self._base(WHOLE, config, "restore_from_path")}
        # Even a tower that was trained has its config elsewhere.
        parts = [TOWER] if has_language else [LANGUAGE, TOWER]
        return {part: self._base(part, config.group("mm_cfg").group(part), "from_pretrained") for part in parts}

    def tokenizer(self) -> Tokenizer:
        if WHOLE in self.bases:
            tokenizer = self.bases[WHOLE].tokenizer()
        else:
            tokenizer = read_tokenizer(self._archive, self._config)
        if self._config.kind == "bert":
            return with_bert_tokens(tokenizer, self.description.architecture["vocab_size"])
        remember_formatting(tokenizer, self._config)
        return tokenizer

    def _base(self, part: str, keys: KeyGroup, key: str) -> ModelSource[Any]:
        if part in self._given_bases:
            return self._given_bases[part]
        recorded = keys.get(key, "")
        if (found := locate_neighbour(str(recorded), self.path)) is None:
            raise IsotronError(
                f"{self.name} leaves weights to its {keys.prefix}{key}, {recorded!r}, which is not there. "
                "Put that model beside the archive, under the same file name."
            )
        return self._open_other(found, PART_KINDS.get(part, self._config.kind), keys.prefix + key)

    def _parsed(self, values: dict[str, Any]) -> Any:
        return parse_architecture(SCHEMAS[self._config.kind], values, f"The model in {self.name} cannot be built")

    def _add_implied_weights(self) -> None:
        """Add the weights that our networks have, but that NeMo's lack or share between two stacks."""
        tensors = self._tensors
        if self._config.kind == "t5" and _POSITIONS in tensors:
            tensors |= dict.fromkeys(("encoder_positions.weight", "decoder_positions.weight"), tensors.pop(_POSITIONS))
        if self._config.kind == "bert" and "binary_head.weight" not in tensors:
            tensors.setdefault(_TOKEN_TYPES, LazyTensor.filled([2, self._config.get("hidden_size")], 0))
            for name in ("pooler.dense.weight", "pooler.dense.bias"):  # Only the binary head reads the pooler.
                tensors.pop(name, None)

    def _keys_from_weights(self) -> dict[str, Any]:
        """Infer the keys that the config lacks. The vocabulary stays padded, as NeMo's softmax covers those rows."""
        tensors = self._tensors
        config = self._config
        base = self.bases.get(WHOLE) or self.bases.get(LANGUAGE)
        sizes = ("vocab_size", "max_position_embeddings")
        values = {key: getattr(base.architecture, key) for key in sizes} if base else {}
        for key, name in zip(sizes, (_EMBEDDINGS, _POSITIONS), strict=True):
            if name in tensors:
                values[key] = tensors[name].shape[0]
        if config.kind == "bert":
            values["bert_binary_head"] = "binary_head.weight" in tensors
            is_post_norm = config.get("transformer_block_type") == "post_ln"
            values["post_ln_final_norm"] = is_post_norm and "encoder.final_layernorm.weight" in tensors
        if config.kind == "t5" and base is None:
            values["tokens_head_bias"] = "output_layer.bias" in tensors
            values["decoder_start_token_id"] = self._decoder_start()
        if config.kind == "neva":
            keys = config.group("mm_cfg").group(TOWER)
            tower = self.bases[TOWER].architecture if TOWER in self.bases else self.bases[WHOLE].architecture.vision
            features = {
                "select_layer": keys.get("vision_select_layer", -2),
                "class_token_length": keys.get("class_token_length", 1),
            }
            values["vision"] = asdict(replace(tower, **features))
        return values

    def _decoder_start(self) -> int:
        if (bos := read_tokenizer(self._archive, self._config).bos_id) is None:
            raise IsotronError(f"The tokenizer of {self.name} has no BOS, with which NeMo's decoder starts.")
        return bos

    def _require_fit(self, architecture: Architecture) -> None:
        tensors = self._tensors
        if architecture.has_tied_output:
            tensors.pop("output_layer.weight", None)  # The last stage's copy of the embeddings.
        expected = weight_shapes(architecture).keys()
        surplus = [
            name
            for name in sorted(tensors.keys() - expected)
            if not (is_adapter(name) and f"{name.rpartition('.')[0]}.weight" in expected)
            and not (name.startswith("vision_tower.") and self._config.kind == "neva")
        ]
        missing = sorted(expected - tensors.keys())
        if WHOLE in self.bases or LANGUAGE in self.bases:
            missing = [name for name in missing if name.startswith("projector.") and WHOLE not in self.bases]
        problems = [f"These are missing: {first_few(missing)}."] if missing else []
        problems += [f"These have no place in the model: {first_few(surplus)}."] if surplus else []
        raise_problems(f"The weights in {self.name} do not fit its config", problems)

    def _convert_adapters(self, architecture: Architecture) -> dict[str, Any] | None:
        """Convert the adapters to the form that Isotron trains, and return their settings."""
        stored = self.own_tensors
        modules = sorted({name.rpartition(".")[0] for name in stored if is_adapter(name)})
        if not modules:
            return None
        keys = self._config.group("peft").group("lora_tuning")
        rank = stored[f"{modules[0]}.lora_a"].shape[0]
        alpha = keys.get("alpha", rank)
        if not isinstance(alpha, int | float) or alpha <= 0:
            raise IsotronError(f"{self.name} has the {keys.prefix}alpha {alpha!r}, which should be above 0.")
        adapters = {each: Adapter(stored[f"{each}.lora_a"], stored[f"{each}.lora_b"], alpha / rank) for each in modules}
        lora, tensors = as_lora(adapters, architecture)
        self._tensors |= tensors
        return asdict(lora)
