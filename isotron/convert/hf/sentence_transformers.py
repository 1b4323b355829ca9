"""The files that sentence-transformers keeps beside an encoder. The library itself is not needed."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_args

from tokenizers import normalizers

from isotron.configs.architecture import BertArchitecture, BertHead
from isotron.configs.architecture.bert import Pooling
from isotron.convert.hf.architectures.shared.bert_like import WITHOUT_WORD_HEAD
from isotron.convert.notices import warn_once
from isotron.convert.tensors import read_json
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, first_few, raise_problems

MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_ENCODER_FILE = "sentence_bert_config.json"
_EARLY_ENCODER_FILES = ("sentence_roberta_config.json", "sentence_xlm-roberta_config.json")
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_IDENTITY = "torch.nn.modules.linear.Identity"
_MANY_LABELS = "multi_label_classification"


def with_modules(folder: Path, architecture: dict[str, Any]) -> dict[str, Any]:
    """Our keys for the encoder in `folder`, with what sentence-transformers adds to it."""
    if architecture.get("head"):
        _Folder(folder).check_classifier(architecture)
    elif (folder / MODULES_FILE).exists():
        if not architecture.get("add_lm_head", True):
            return as_embedding_model(folder, architecture)
        warn_once(f"{folder} has a masked-word head and opens as such a model, so its {MODULES_FILE} is left out.")
    return architecture


def as_embedding_model(folder: Path, architecture: dict[str, Any]) -> dict[str, Any]:
    head = _Folder(folder).embedding_head(_position_limit(architecture))
    return {**architecture, **WITHOUT_WORD_HEAD, "lm_head_activation": None, "head": head}


def with_case_of(folder: Path, tokenizer: Tokenizer) -> Tokenizer:
    """`do_lower_case` becomes a step of the tokenizer itself, so that it is saved and exported with it."""
    if (folder / MODULES_FILE).exists() and _Folder(folder).encoder.get("do_lower_case"):
        core = tokenizer.backend.backend_tokenizer
        if core.normalizer is None:
            core.normalizer = normalizers.Lowercase()
        elif "A" in core.normalizer.normalize_str("A"):
            core.normalizer = normalizers.Sequence([normalizers.Lowercase(), core.normalizer])
    return tokenizer


class _Folder:
    """Reads the files, and collects what cannot be honoured."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._problems: list[str] = []
        self._modules = self._read_modules()
        self._model = self._read(_MODEL_FILE)
        self.encoder = next(filter(None, map(self._read, (_ENCODER_FILE, *_EARLY_ENCODER_FILES))), {})

    def embedding_head(self, position_limit: int) -> dict[str, Any]:
        self._require_modules(["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
        self._check_settings("SentenceTransformer", "feature-extraction", "token_embeddings", "last_hidden_state")
        places = dict(self._modules)
        normalize = "Normalize" in places
        if normalize:
            file = Path(places["Normalize"], "config.json")
            usual = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
            self._require_usual(file, self._read(file), usual)
        pooling = self._pooling(Path(places["Pooling"], "config.json"))
        self._raise_problems()

        similarity = self._model.get("similarity_fn_name") or "cosine"
        if similarity != "cosine" and not (similarity == "dot" and normalize):
            warn_once(f"{self._path} has the similarity_fn_name {similarity!r}. Training and an export use cosines.")
        max_length = self._max_length(position_limit)
        return {"task": "embed", "pooling": pooling, "normalize": normalize, "max_seq_length": max_length}

    def check_classifier(self, architecture: Mapping[str, Any]) -> None:
        """As a CrossEncoder would read it."""
        if self._modules:
            self._require_modules(["Transformer"])
            self._check_settings("CrossEncoder", "sequence-classification", "scores", "logits")
        limit = _position_limit(architecture)
        max_length = self._max_length(limit)
        self._raise_problems()

        config = self._read("config.json")
        activation = (
            self._model.get("activation_fn")
            or (config.get("sentence_transformers") or {}).get("activation_fn")
            or config.get("sbert_ce_default_activation_function")
        )
        if activation is None:
            return
        name = str(activation).rpartition(".")[2]
        if name != "Identity" and not (name == "Sigmoid" and architecture["head"]["problem_type"] == _MANY_LABELS):
            warn_once(f"As a CrossEncoder, {self._path} ends with a {name}. Isotron gives the logits before that.")
        if max_length and max_length < limit:
            warn_once(
                f"As a CrossEncoder, {self._path} cuts texts at {max_length} tokens. Isotron cuts them at {limit}, "
                "or at the data's max_seq_length."
            )

    def _require_modules(self, *supported: list[str]) -> None:
        kinds = [kind for kind, _ in self._modules]
        if kinds not in supported:
            choices = ", or ".join(" + ".join(each) for each in supported)
            self._problems.append(f"{MODULES_FILE} has {' + '.join(kinds)}, but Isotron supports only {choices}.")
        elif Path(self._modules[0][1]) != Path():
            self._problems.append(f"{MODULES_FILE} has its Transformer in {self._modules[0][1]}, and not beside it.")
        self._raise_problems()

    def _check_settings(self, model_type: str, task: str, output: str, their_output: str) -> None:
        usual = {
            "transformer_task": task,
            "module_output_name": output,
            "modality_config": {"text": {"method": "forward", "method_output_name": their_output}},
        }
        self._require_usual(_ENCODER_FILE, self.encoder, usual, ["max_seq_length", "do_lower_case", "unpad_inputs"])
        known = ["__version__", "prompts", "default_prompt_name", "similarity_fn_name", "activation_fn"]
        self._require_usual(_MODEL_FILE, self._model, {"model_type": model_type}, [*known, "keep_in_fp32_modules"])

        prompts = {name: text for name, text in (self._model.get("prompts") or {}).items() if text}
        default = self._model.get("default_prompt_name")
        if default in prompts:
            self._problems.append(
                f"default_prompt_name puts {prompts[default]!r} before every text, which Isotron does not do. "
                f"Put that in your texts, and remove the key from {_MODEL_FILE} in a copy of the folder."
            )
        elif prompts:
            listed = first_few([f"{name} ({text!r})" for name, text in prompts.items()])
            warn_once(f"{self._path} has the prompts {listed}. Isotron adds and exports none: put them in your texts.")

    def _pooling(self, file: Path) -> str:
        config = read_json(self._path / file)
        # include_prompt matters only to a text that is given a prompt.
        known = ["pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"]
        self._require_usual(file, config, {}, [*known, *_POOLING_FLAGS.values()])
        modes = config.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)]
        modes = (modes or ["mean"]) if isinstance(modes, list) else [modes]
        if len(modes) > 1 or modes[0] not in get_args(Pooling):
            self._problems.append(
                f"{file} pools by {' and '.join(map(str, modes))}, "
                f"but Isotron supports only one of {', '.join(get_args(Pooling))}."
            )
        return modes[0]

    def _max_length(self, position_limit: int) -> int | None:
        """Newer versions keep it in the tokenizer."""
        length = self.encoder.get("max_seq_length")
        if length is None:
            length = self._read("tokenizer_config.json").get("model_max_length")
            return length if isinstance(length, int) and 0 < length < position_limit else None
        if not isinstance(length, int) or length < 1:
            raise IsotronError(f"max_seq_length in {self._path / _ENCODER_FILE} is {length!r}, which is no length.")
        return min(length, position_limit)

    def _require_usual(
        self, file: str | Path, values: Mapping[str, Any], usual: Mapping[str, Any], known: Collection[str] = ()
    ) -> None:
        for key, value in values.items():
            if value and key not in known and value != usual.get(key):
                self._problems.append(f"{key} in {file} is {value!r}, which Isotron does not support.")

    def _raise_problems(self) -> None:
        raise_problems(f"The sentence-transformers model in {self._path} cannot be honoured", self._problems)

    def _read(self, file: str | Path) -> dict[str, Any]:
        return read_json(self._path / file) if (self._path / file).exists() else {}

    def _read_modules(self) -> list[tuple[str, str]]:
        """Each one's class and folder. The library's own classes have moved between its versions."""
        path = self._path / MODULES_FILE
        if not path.exists():
            return []
        try:
            listed = json.loads(path.read_text(encoding="utf-8"))
            return [(_class_name(module["type"]), str(module["path"])) for module in listed]
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise IsotronError(f"{path} should hold a JSON list of modules, each with a type and a path.") from error


def _class_name(full_name: str) -> str:
    return full_name.rpartition(".")[2] if full_name.startswith("sentence_transformers.") else full_name


def _position_limit(architecture: Mapping[str, Any]) -> int:
    return architecture["max_position_embeddings"] - architecture.get("position_offset", 0)


def cross_encoder_config(head: BertHead) -> dict[str, Any]:
    """For config.json. A CrossEncoder would put a sigmoid on any single output, even on one that is a number."""
    if head.task != "classify" or len(head.labels) != 1 or head.problem_type == _MANY_LABELS:
        return {}
    return {"sbert_ce_default_activation_function": _IDENTITY}


def write_modules(folder: Path, architecture: BertArchitecture) -> None:
    """For an embedding model, in the form of the library's version 2, which later ones read too."""
    head = architecture.head
    if head is None or head.task != "embed":
        return
    places = {"Transformer": "", "Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if head.normalize else {})
    for place in places.values():
        (folder / place).mkdir(exist_ok=True)
    # Early versions know only these flags, and take the mean unless they are told not to.
    modes = dict.fromkeys(["cls", "mean", "max", head.pooling])
    files = {
        MODULES_FILE: [
            {"idx": number, "name": str(number), "path": place, "type": f"sentence_transformers.models.{kind}"}
            for number, (kind, place) in enumerate(places.items())
        ],
        _ENCODER_FILE: {"max_seq_length": head.max_seq_length, "do_lower_case": False},
        _MODEL_FILE: {"similarity_fn_name": "cosine"},
        "1_Pooling/config.json": {
            "word_embedding_dimension": architecture.hidden_size,
            **{_POOLING_FLAGS[mode]: mode == head.pooling for mode in modes},
        },
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values, indent=2))
