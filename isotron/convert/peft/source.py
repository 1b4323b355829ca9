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
from isotron.convert.adapters import Adapter, as_lora, with_token_rows
from isotron.convert.hf.architectures.shared import heads
from isotron.convert.hf.sentence_transformers import with_case_of
from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.hf.tables import TensorRule
from isotron.convert.lazy import LazyTensor, stacked_columns, stacked_rows
from isotron.convert.location import ADAPTER_CONFIG, Location, locate_neighbour
from isotron.convert.peft import encoders
from isotron.convert.peft.settings import ADAPTER_FILES, BASE_FOLDER, PeftSettings
from isotron.convert.peft.tensors import PeftTensors
from isotron.convert.peft.vocabulary import Vocabulary
from isotron.convert.saved_model import WHOLE, Description
from isotron.convert.stored import A, ModelSource, Opener, fingerprint_of, has_vocabulary_rows
from isotron.convert.tensors import StoredTensors, find_weights, require_weights, weight_digests
from isotron.data.text.tokenizer import HUB_SCHEME, Tokenizer
from isotron.errors import IsotronError, first_few, warn_once
from isotron.hashing import file_digest


class PeftSource(ModelSource[A]):
    def __init__(
        self, location: Location, open_other: Opener, given_bases: Mapping[str, ModelSource[Any]] | None
    ) -> None:
        super().__init__(location)
        self._settings = PeftSettings.read(self.path)
        self._base = self._open_base(open_other, given_bases or {})
        self._theirs = PeftTensors.read(location, self._settings, self._base)
        saved = self._theirs.whole

        architecture = self._base.architecture
        if "score.weight" in saved and self._base.description.kind == "gpt":
            if (labels := saved["score.weight"].shape[0]) != 1:
                raise IsotronError(f"{self.name} is a classifier with {labels} outputs. A reward model has one.")
            architecture = replace(architecture, **heads.reward_keys(self._base.config))
            architecture = replace(architecture, **exported_reward_keys(self._settings.values))
        if self._base.description.kind == "bert":
            architecture = encoders.with_head(self.location, self._settings, self._base, saved)
        self._vocabulary = Vocabulary(self._theirs, self._base, self._settings, location)
        architecture = self._vocabulary.applied_to(architecture)
        adapters, self._tensors = self._under_our_names(architecture)
        lora = None
        ids, updates = self._vocabulary.row_updates(architecture)
        if adapters:
            config, matrices = as_lora(adapters, architecture)
            lora = asdict(replace(config, trainable_tokens=ids))
            self._tensors |= matrices | updates
        else:  # Nothing is left that Isotron trains as adapters, so the rows replace the base's too.
            for key, update in updates.items():
                name = f"{key.removesuffix(TOKEN_ROWS)}.weight"
                self._tensors[name] = with_token_rows(self._vocabulary.weight(name, architecture), ids, update, name)
        self.description = Description(self._base.description.kind, asdict(architecture), lora)

    @cached_property
    def fingerprint(self) -> str:
        digests = [
            file_digest(self.path / ADAPTER_CONFIG),
            *weight_digests(require_weights(self.location, ADAPTER_FILES)),
        ]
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

    def _under_our_names(self, architecture: Any) -> tuple[dict[str, Adapter], dict[str, LazyTensor]]:
        """Return the adapters that Isotron can train further, and the weights that change in other ways."""
        theirs = self._theirs
        adapters = {}
        replaced = self._vocabulary.changed_weights(architecture)
        changed = {*theirs.adapters, *theirs.whole}
        only_merged = {*theirs.whole, *theirs.magnitudes}
        unused = changed - self._vocabulary.tied_names
        for name, rule in self._base.family.rules(architecture).items():
            unused -= set(rule.sources)
            if has_vocabulary_rows(name) or changed.isdisjoint(rule.sources):
                continue
            module = name.removesuffix(".weight")
            if rule.experts:
                adapters[module] = theirs.adapters[rule.sources[0]]
                adapters[module].require_fit(self._base.own_tensors[name].shape, name)
            elif target_of(module) and only_merged.isdisjoint(rule.sources):
                adapters[module] = self._fused(name, rule)
            else:
                replaced[name] = rule.combine([self._changed(name, rule, source) for source in rule.sources])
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
        adapters = [self._theirs.adapters.get(source) for source in rule.sources]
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
        theirs = self._theirs  # A new head is saved whole, and the base lacks it.
        before = theirs.whole.get(source) or rule.split(self._base.own_tensors[name])[rule.sources.index(source)]
        return theirs.merged_into(before, source, rule.transposed)


def _b_over(distinct: Sequence[LazyTensor], adapter: Adapter | None, outputs: int, scale: float) -> LazyTensor:
    """Widen a projection's B to all the `distinct` matrices A, with zeros for those that are not its own."""
    zeros = [LazyTensor.filled(torch.Size([outputs, a.shape[0]]), 0) for a in distinct]
    own = [adapter.b_for(scale) if adapter and adapter.a.equal(a) else None for a in distinct]
    return stacked_columns([b or zero for b, zero in zip(own, zeros, strict=True)])


def model_beside(adapters: Location) -> HuggingFaceSource[Any] | None:
    """Open the whole model in the same folder, if there is one. Some trainers put only its config.json there."""
    if not (adapters.path / "config.json").exists():
        return None
    return HuggingFaceSource(adapters) if find_weights(adapters) else None
