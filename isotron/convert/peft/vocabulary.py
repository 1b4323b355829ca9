"""Works out what peft's adapters do to the embeddings and the output layer, which they may resize, change or untie."""

from dataclasses import replace
from typing import Any

from isotron.convert.hf.source import HuggingFaceSource
from isotron.convert.lazy import LazyTensor
from isotron.convert.location import Location
from isotron.convert.peft.settings import PeftSettings
from isotron.convert.peft.tensors import PeftTensors
from isotron.convert.peft.token_rows import as_updates
from isotron.convert.stored import OUTPUT_LAYER, WORD_EMBEDDINGS, has_vocabulary_rows
from isotron.convert.vocabulary import TYING_KEYS, resized
from isotron.data.text.tokenizer import load_tokenizer
from isotron.errors import IsotronError


class Vocabulary:
    def __init__(
        self, theirs: PeftTensors, base: HuggingFaceSource[Any], settings: PeftSettings, location: Location
    ) -> None:
        self._theirs = theirs
        self._base = base
        self._location = location
        self._keeps_tied = bool(settings.values.get("ensure_weight_tying"))
        sources = set(self._sources(base.architecture).values())
        self._original_of = {copy: of for copy, of in base.family.tied_tensors.items() if copy not in sources}
        self.tied_names = {*self._original_of, *self._original_of.values()}
        """transformers' names for the weights that the base ties."""

    def applied_to(self, architecture: Any) -> Any:
        """Give the architecture the adapters' vocabulary size, and untie it if they make the two matrices differ."""
        architecture = replace(architecture, vocab_size=self._size(architecture))
        untied = replace(architecture, **{key: False for key in TYING_KEYS if hasattr(architecture, key)})
        sources = self._sources(untied)
        embeddings, output = sources[WORD_EMBEDDINGS], sources.get(OUTPUT_LAYER)
        copies = [copy for copy, of in self._original_of.items() if of == embeddings]
        if not architecture.predicts_tokens or not any(map(self._is_changed, [embeddings, *copies])):
            return architecture
        inputs = self.weight(WORD_EMBEDDINGS, architecture)
        is_untied = False
        for copy in copies:
            follows = self._keeps_tied and embeddings in self._theirs.copies
            if follows or self._module_weight(WORD_EMBEDDINGS, copy, architecture).equal(inputs):
                continue
            if copy != output or self._theirs.trained_rows:
                raise self._cannot_untie(copy, embeddings)
            is_untied = True
        return untied if is_untied else architecture

    def changed_weights(self, architecture: Any) -> dict[str, LazyTensor]:
        """Return the weights that the base cannot provide, by our names."""
        of_base = self._sources(self._base.architecture)
        return {
            name: self.weight(name, architecture)
            for name, source in self._sources(architecture).items()
            if self._is_changed(source) or name not in of_base
        }

    def weight(self, name: str, architecture: Any) -> LazyTensor:
        """Return one of our weights with everything applied but the trained rows."""
        return self._module_weight(name, self._sources(architecture)[name], architecture)

    def row_updates(self, architecture: Any) -> tuple[tuple[int, ...], dict[str, LazyTensor]]:
        """Return the ids of the trained token rows, and what they add to the embeddings and to the output layer."""
        if not (left := dict(self._theirs.trained_rows)):
            return (), {}
        sources = {name: source for name, source in self._sources(architecture).items() if name.endswith(".weight")}
        trained = {name: left.pop(source) for name, source in sources.items() if source in left}
        embeddings = trained.get(WORD_EMBEDDINGS)
        place = self._location.name
        if self._base.description.kind == "t5" and trained.keys() != sources.keys():
            raise IsotronError(
                f"{place} trains token rows of a T5 whose output layer is not tied, and what peft does with those "
                "depends on the version of transformers. Merge the adapters with peft's merge_and_unload."
            )
        for source, rows in left.items():
            if self._base.family.tied_tensors.get(source) != sources[WORD_EMBEDDINGS]:
                raise IsotronError(f"{place} trains rows of {source}, which has no row for each token.")
            if embeddings is None or not rows.equal(embeddings):
                raise self._cannot_untie(source, sources[WORD_EMBEDDINGS])
        return as_updates(trained, {name: self.weight(name, architecture) for name in sources}, place)

    def _sources(self, architecture: Any) -> dict[str, str]:
        """Map our names of the weights with a row for each token to transformers'."""
        rules = self._base.family.rules(architecture)
        return {name: rule.sources[0] for name, rule in rules.items() if has_vocabulary_rows(name)}

    def _size(self, architecture: Any) -> int:
        """Take the size of a saved matrix. Rows that lie beyond the base's call for the tokenizer's, as in peft."""
        saved = self._theirs.whole
        names = [*self._sources(architecture).values(), *self._original_of]
        if stored := next((saved[name] for name in names if name in saved), None):
            return stored.shape[0]
        size = architecture.vocab_size
        has_new_rows = any(max(rows.ids, default=0) >= size for rows in self._theirs.trained_rows.values())
        if has_new_rows and (self._location.path / "tokenizer_config.json").exists():
            return max(size, load_tokenizer(self._location.path).vocab_size)
        return size

    def _is_changed(self, source: str) -> bool:
        return source in self._theirs.adapters or source in self._theirs.copies or self._in_place(source) is not None

    def _in_place(self, source: str) -> LazyTensor | None:
        """Find what peft loads into the base's weight, under its own name or under that of a weight tied to it."""
        original = self._original_of.get(source, source)
        names = [source, original, *(copy for copy, of in self._original_of.items() if of == original)]
        return next(filter(None, map(self._theirs.in_place.get, names)), None)

    def _module_weight(self, name: str, source: str, architecture: Any) -> LazyTensor:
        """Return the weight that the module `source` computes with. `name` is the base's weight that it starts from."""
        of_base = WORD_EMBEDDINGS if name == OUTPUT_LAYER and source in self._original_of else name
        before = self._theirs.copies.get(source) or self._in_place(source) or self._base.own_tensors[of_base]
        return self._theirs.merged_into(resized(before, architecture.vocab_size), source)

    def _cannot_untie(self, copy: str, embeddings: str) -> IsotronError:
        return IsotronError(
            f"{self._location.name} makes {copy} differ from {embeddings}, which its base ties. Merge it with "
            "peft's merge_and_unload, and save that with tie_word_embeddings set to false."
        )
