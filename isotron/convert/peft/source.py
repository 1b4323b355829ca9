"""Opens a folder of peft's adapters as a model, with its base."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import torch

from isotron.configs.migration import exported_reward_keys
from isotron.configs.peft import TOKEN_ROWS, target_of
from isotron.convert.adapters import Adapter, as_lora, merged, with_token_rows
from isotron.convert.hf.architectures.shared import heads
from isotron.convert.hf.sentence_transformers import with_case_of
from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.hf.tables import TensorRule
from isotron.convert.lazy import LazyTensor, stacked_columns, stacked_rows
from isotron.convert.location import ADAPTER_CONFIG, Location, locate_neighbour
from isotron.convert.peft import encoders, experts
from isotron.convert.peft.settings import ADAPTER_WEIGHTS, BASE_FOLDER, PREFIX, PeftSettings
from isotron.convert.peft.token_rows import ROWS_SUFFIX, TrainedRows, as_updates, read_rows
from isotron.convert.saved_model import WHOLE, Description
from isotron.convert.stored import A, ModelSource, Opener, fingerprint_of
from isotron.convert.tensors import StoredTensors, open_tensors
from isotron.data.text.tokenizer import HUB_SCHEME, Tokenizer
from isotron.errors import IsotronError, first_few, warn_once
from isotron.hashing import file_digest

_EMBEDDINGS = "embedding.word_embeddings.weight"
_OUTPUT_LAYER = "output_layer.weight"
_MATRIX = re.compile(r"(?P<module>.*)\.(lora_A\.weight|(?P<of_embeddings>lora_embedding_A))")
_ON_SINGLE_EXPERTS = re.compile(r"\.experts\.(?!(base_layer\.)?lora_[AB]\.weight)")


class PeftSource(ModelSource[A]):
    def __init__(
        self, location: Location, open_other: Opener, given_bases: Mapping[str, ModelSource[Any]] | None
    ) -> None:
        super().__init__(location)
        self._settings = PeftSettings.read(self.path)
        self._base = self._open_base(open_other, given_bases or {})
        self._adapters: dict[str, Adapter] = {}
        self._saved_whole: dict[str, LazyTensor] = {}
        self._trained_rows: dict[str, TrainedRows] = {}
        self._read_tensors()

        architecture = self._base.architecture
        if "score.weight" in self._saved_whole and self._base.description.kind == "gpt":
            if (labels := self._saved_whole["score.weight"].shape[0]) != 1:
                raise IsotronError(f"{self.name} is a classifier with {labels} outputs. A reward model has one.")
            architecture = replace(architecture, **heads.reward_keys(self._base.config))
            architecture = replace(architecture, **exported_reward_keys(self._settings.values))
        if self._base.description.kind == "bert":
            architecture = encoders.with_head(self.location, self._settings, self._base, self._saved_whole)
        adapters, self._tensors = self._under_our_names(architecture)
        if _EMBEDDINGS in self._tensors:  # They grow when tokens are added.
            architecture = replace(architecture, vocab_size=self._tensors[_EMBEDDINGS].shape[0])
        lora = None
        ids, updates = self._token_updates(architecture)
        if adapters:
            config, matrices = as_lora(adapters, architecture)
            lora = asdict(replace(config, trainable_tokens=ids))
            self._tensors |= matrices | updates
        else:  # Nothing is left that Isotron trains as adapters, so the rows replace the base's too.
            for key, update in updates.items():
                name = f"{key.removesuffix(TOKEN_ROWS)}.weight"
                self._tensors[name] = with_token_rows(self._current(name), ids, update, name)
        self.description = Description(self._base.description.kind, asdict(architecture), lora)

    @cached_property
    def fingerprint(self) -> str:
        digests = [file_digest(self.path / name) for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS)]
        return fingerprint_of([*digests, self._base.fingerprint])

    @property
    def own_tensors(self) -> StoredTensors:
        return StoredTensors(self.name, self._tensors)

    @property
    def bases(self) -> Mapping[str, ModelSource[Any]]:
        return {WHOLE: self._base}

    @property
    def generation_defaults(self) -> dict[str, Any]:
        return super().generation_defaults or self._base.generation_defaults

    def tokenizer(self) -> Tokenizer:
        tokenizer = super().tokenizer() if (self.path / "tokenizer_config.json").exists() else self._base.tokenizer()
        return with_case_of(self.path, tokenizer) if self.description.kind == "bert" else tokenizer

    def _open_base(self, open_other: Opener, given: Mapping[str, ModelSource[Any]]) -> HuggingFaceSource[Any]:
        base = given.get(WHOLE) or self._recorded_base(open_other)
        if not isinstance(base, HuggingFaceSource) or base.description.kind == "vision":
            raise IsotronError(f"The base of peft's adapters is a Hugging Face language model. {base.name} is not.")
        return base

    def _recorded_base(self, open_other: Opener) -> ModelSource[Any]:
        """Open the model that the adapters name. A model in their folder is the fallback, as it may be merged."""
        key = "base_model_name_or_path"
        recorded = str(self._settings.values.get(key) or "")
        own = self.path / BASE_FOLDER
        if recorded.endswith(f"/{BASE_FOLDER}") and (own / "config.json").exists():
            # The folder may have been moved, and another export may be in its old place.
            self.location.with_files(f"{BASE_FOLDER}/*")
            return open_other(str(own), None, key)
        names_itself = os.path.realpath(recorded) == os.path.realpath(self.path) or (
            self.location.lasting_name.startswith(f"{HUB_SCHEME}{recorded}@")
        )
        if names_itself and (beside := model_beside(self.location)):
            return beside
        try:
            if (found := locate_neighbour(recorded, self.path, self._settings.values.get("revision"))) is None:
                raise IsotronError(
                    f"{self.name} holds only adapters for the model {recorded!r}, which is not there. "
                    f"Give its path as {key} in {self.path / ADAPTER_CONFIG}."
                )
            return open_other(found, None, key)
        except IsotronError:
            if (beside := model_beside(self.location)) is None:
                raise
        warn_once(
            f"The adapters in {self.name} name the base {recorded!r}, which cannot be opened. As in transformers, they "
            f"are applied to the whole model beside them. If that has them merged in already, remove {ADAPTER_CONFIG}."
        )
        return beside

    def _read_tensors(self) -> None:
        """Read the adapters, the trained token rows and the whole tensors, under the names in the base's rules."""
        path = self.location.with_files(ADAPTER_WEIGHTS) / ADAPTER_WEIGHTS
        if not path.exists():
            raise IsotronError(
                f"{self.name} has no {ADAPTER_WEIGHTS}. Pickled weights are never read: "
                "load them with peft and call save_pretrained to convert them."
            )
        stored = open_tensors(path)
        if on_experts := sorted(filter(_ON_SINGLE_EXPERTS.search, stored)):
            raise IsotronError(
                f"{self.name} changes experts, but not through target_parameters: {first_few(on_experts)}. "
                "Merge the adapters with peft's merge_and_unload."
            )
        left = dict(stored)
        for key in stored:
            if key.endswith(ROWS_SUFFIX):
                module = key.removeprefix(PREFIX).removesuffix(ROWS_SUFFIX)
                rows = read_rows(module, left.pop(key), self._settings.values.get("trainable_token_indices"), self.name)
                self._trained_rows[self._base.family.renamed(f"{module}.weight")] = rows
            elif matrix := _MATRIX.fullmatch(key):
                other = re.sub(r"A(\.weight)?$", r"B\1", key)
                a, b = stored[key], stored[other]
                del left[key], left[other]
                module = matrix["module"].removeprefix(PREFIX)
                if wrapper := experts.EXPERTS_MODULE.fullmatch(module):
                    self._read_expert_adapters(wrapper["module"], bool(wrapper["is_inner"]), a, b)
                    continue
                is_on_parameter = self._settings.targets_parameter(f"{module}.weight")
                scale = self._settings.scale(f"{module}.weight" if is_on_parameter else module, a.shape[0])
                adapter = Adapter(b.t(), a.t(), scale) if matrix["of_embeddings"] else Adapter(a, b, scale)
                self._adapters[self._base.family.renamed(f"{module}.weight")] = adapter
        for key, tensor in left.items():
            unwrapped = re.sub(r"(\.token_adapter)?\.base_layer\.", ".", key.removeprefix(PREFIX))
            self._saved_whole[self._base.family.renamed(unwrapped)] = tensor

    def _read_expert_adapters(self, module: str, is_inner: bool, a: LazyTensor, b: LazyTensor) -> None:
        """Keep the adapters of a stack of experts under the name of the first expert's first projection."""
        parameters = [f"{module}.{name}" for name in experts.PARAMETERS.values()]
        targeted = list(filter(self._settings.targets_parameter, parameters))
        count = getattr(self._base.architecture, "num_moe_experts", None)
        if not count or len(targeted) < 1 + is_inner or a.shape[0] % count or a.shape[0] != b.shape[-1]:
            raise IsotronError(
                f"The adapters of {self.name} on {module} do not fit its target_parameters and its base."
            )
        parameter = targeted[0 if is_inner else -1]
        a, b = experts.as_stacks(a, b, count)
        first, *_ = self._base.family.as_in_rules({parameter: b})
        self._adapters[first] = Adapter(a, b, self._settings.scale(parameter, a.shape[1]))

    def _token_updates(self, architecture: Any) -> tuple[tuple[int, ...], dict[str, LazyTensor]]:
        """Return the ids of the trained token rows, and what they add to the embeddings and to the output layer."""
        if not self._trained_rows:
            return (), {}
        family = self._base.family
        rules = family.rules(architecture)
        theirs = {name: rules[name].sources[0] for name in (_EMBEDDINGS, _OUTPUT_LAYER) if name in rules}
        left = dict(self._trained_rows)
        trained = {name: left.pop(source) for name, source in theirs.items() if source in left}
        embeddings = trained.get(_EMBEDDINGS)
        if self._base.description.kind == "t5" and trained.keys() != theirs.keys():
            raise IsotronError(
                f"{self.name} trains token rows of a T5 whose output layer is not tied, and what peft does with those "
                "depends on the version of transformers. Merge the adapters with peft's merge_and_unload."
            )
        for source, rows in left.items():
            if family.tied_tensors.get(source) != theirs[_EMBEDDINGS]:
                raise IsotronError(f"{self.name} trains rows of {source}, which has no row for each token.")
            if embeddings is None or not rows.equal(embeddings):
                raise self._untied(source, theirs[_EMBEDDINGS])
        return as_updates(trained, {name: self._current(name) for name in theirs}, self.name)

    def _current(self, name: str) -> LazyTensor:
        return self._tensors.get(name) or self._base.own_tensors[name]

    def _under_our_names(self, architecture: Any) -> tuple[dict[str, Adapter], dict[str, LazyTensor]]:
        """Return the adapters that Isotron can train further, and the weights that change in other ways."""
        adapters = {}
        replaced = {}
        unused = {*self._adapters, *self._saved_whole}
        for name, rule in self._base.family.rules(architecture).items():
            if unused.isdisjoint(rule.sources):
                continue
            unused -= set(rule.sources)
            module = name.removesuffix(".weight")
            if rule.experts:
                adapters[module] = self._adapters[rule.sources[0]]
                adapters[module].require_fit(self._base.own_tensors[name].shape, name)
            elif target_of(module) and self._saved_whole.keys().isdisjoint(rule.sources):
                adapters[module] = self._fused(name, rule)
            else:
                replaced[name] = rule.combine([self._changed(name, rule, source) for source in rule.sources])
        unused -= self._tied_copies(architecture, replaced)
        # Ignore inert tensors, such as an omitted tower's. A projector's second layer is inert only until it changes.
        inert = {name for name in unused if re.fullmatch(self._base.family.inert_tensors, name)}
        unused -= {name for name in inert if not name.startswith("multi_modal_projector.linear_2")}
        if unused:
            raise IsotronError(
                f"{self.name} changes weights that {self._base.name} does not have: {first_few(sorted(unused))}."
            )
        return adapters, replaced

    def _fused(self, name: str, rule: TensorRule) -> Adapter:
        """Fuse the adapters of projections that peft keeps separate. Their ranks add up, unless they share A."""
        by_rows = replace(rule, transposed=False)
        shapes = [part.shape for part in by_rows.split(self._base.own_tensors[name])]
        adapters = [self._adapters.get(source) for source in rule.sources]
        distinct: list[LazyTensor] = []
        for source, adapter, shape in zip(rule.sources, adapters, shapes, strict=True):
            if adapter:
                adapter.require_fit(shape, source)
                if not any(adapter.a.equal(a) for a in distinct):
                    distinct.append(adapter.a)
        scale = next(adapter.scale for adapter in adapters if adapter)
        rows = [_b_over(distinct, adapter, shape[0], scale) for adapter, shape in zip(adapters, shapes, strict=True)]
        return Adapter(stacked_rows(distinct), by_rows.combine(rows), scale)

    def _changed(self, name: str, rule: TensorRule, source: str) -> LazyTensor:
        tensor = self._saved_whole.get(source) or rule.split(self._base.own_tensors[name])[rule.sources.index(source)]
        if source not in self._adapters:
            return tensor
        if rule.transposed:
            return merged(tensor.t(), self._adapters[source], source).t()
        return merged(tensor, self._adapters[source], source)

    def _tied_copies(self, architecture: Any, replaced: Mapping[str, LazyTensor]) -> set[str]:
        """Name the tied copies of changed embeddings, and reject adapters that make a copy differ from them."""
        rules = self._base.family.rules(architecture)
        own = {source for rule in rules.values() for source in rule.sources}
        (embeddings,) = rules[_EMBEDDINGS].sources
        tied = [copy for copy, of in self._base.family.tied_tensors.items() if of == embeddings and copy not in own]
        changed = {*self._adapters, *self._saved_whole}
        if changed.isdisjoint([embeddings, *tied]) or not architecture.predicts_tokens:
            return set()
        for copy in tied:
            used = self._changed(_EMBEDDINGS, TensorRule([copy]), copy)
            if not used.equal(replaced.get(_EMBEDDINGS) or self._base.own_tensors[_EMBEDDINGS]):
                raise self._untied(copy, embeddings)
        return set(tied)

    def _untied(self, copy: str, embeddings: str) -> IsotronError:
        return IsotronError(
            f"{self.name} makes {copy} differ from {embeddings}, which its base ties. Merge it with "
            "peft's merge_and_unload, and save that with tie_word_embeddings set to false."
        )


def _b_over(distinct: Sequence[LazyTensor], adapter: Adapter | None, outputs: int, scale: float) -> LazyTensor:
    """Widen a projection's B to all the `distinct` matrices A, with zeros for those that are not its own."""
    zeros = [LazyTensor.filled(torch.Size([outputs, a.shape[0]]), 0) for a in distinct]
    own = [adapter.b_for(scale) if adapter and adapter.a.equal(a) else None for a in distinct]
    return stacked_columns([b or zero for b, zero in zip(own, zeros, strict=True)])


def model_beside(adapters: Location) -> HuggingFaceSource[Any] | None:
    """Open the whole model in the same folder, if there is one. Some trainers put only its config.json there."""
    if not (adapters.path / "config.json").exists():
        return None
    has_weights = any(adapters.with_files("model*.safetensors").glob("model*.safetensors"))
    return HuggingFaceSource(adapters) if has_weights else None
