"""Reads and writes the files that sentence-transformers keeps beside an encoder, without importing that library."""

import json
from collections.abc import Collection, Mapping
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, get_args

from tokenizers import normalizers
from tokenizers.processors import TemplateProcessing

from isotron.configs.architecture import BertArchitecture, BertHead
from isotron.configs.architecture.bert import DOCUMENT_PROMPTS, QUERY_PROMPT, Pooling, ScoreActivation, Similarity
from isotron.configs.files import read_json_value
from isotron.convert.hf.architectures.shared.bert_like import WITHOUT_WORD_HEAD
from isotron.convert.location import MODULES_FILE
from isotron.convert.tensors import read_json
from isotron.data.text.tokenizer import Tokenizer
from isotron.errors import IsotronError, raise_problems, warn_once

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
_CROSS_ENCODER_SETTINGS = ("sequence-classification", "scores", "logits")


def with_modules(folder: Path, architecture: dict[str, Any]) -> dict[str, Any]:
    """Add the settings in sentence-transformers' files to the architecture keys of the encoder in `folder`."""
    if architecture.get("head"):
        return architecture | {"head": _Folder(folder).label_head(architecture["head"], _position_limit(architecture))}
    if not (folder / MODULES_FILE).exists():
        return architecture
    if not architecture.get("add_lm_head", True) or _Folder(folder).has_pooling:
        return as_embedding_model(folder, architecture)
    warn_once(
        f"{folder} is not a dense embedding model. It opens as the masked-word model that it is built on, "
        f"without the other modules of its {MODULES_FILE}."
    )
    return architecture


def as_embedding_model(folder: Path, architecture: dict[str, Any]) -> dict[str, Any]:
    head = _Folder(folder).embedding_head(_position_limit(architecture))
    return {**architecture, **WITHOUT_WORD_HEAD, "lm_head_activation": None, "head": head}


def as_the_library_tokenizes(folder: Path, tokenizer: Tokenizer, task: str) -> Tokenizer:
    """Build the library's own preprocessing into the tokenizer, so that it is saved and exported too."""
    if task == "classify":
        _drop_hidden_token_types(tokenizer.backend)
    return with_case_of(folder, tokenizer)


def with_case_of(folder: Path, tokenizer: Tokenizer) -> Tokenizer:
    """Make sentence-transformers' `do_lower_case` a step of the tokenizer."""
    if not (folder / MODULES_FILE).exists() or not _Folder(folder).encoder.get("do_lower_case"):
        return tokenizer
    if tokenizer.backend.is_fast:
        core = tokenizer.backend.backend_tokenizer
        if core.normalizer is None:
            core.normalizer = normalizers.Lowercase()
        elif "A" in core.normalizer.normalize_str("A"):
            core.normalizer = normalizers.Sequence([normalizers.Lowercase(), core.normalizer])
    elif tokenizer.text_to_ids("A The") != tokenizer.text_to_ids("a the"):
        raise IsotronError(
            f"{folder / _ENCODER_FILE} sets do_lower_case, which needs a tokenizer with a tokenizer.json. "
            "Put your texts in lower case, and remove the key in a copy of the folder."
        )
    return tokenizer


def _drop_hidden_token_types(backend: Any) -> None:
    """Give both texts of a pair the type 0, as transformers does when the tokenizer returns no token types."""
    if "token_type_ids" in backend.model_input_names or not backend.is_fast:
        return
    probe = backend("a", "a", return_token_type_ids=True)
    if not any(probe["token_type_ids"]):
        return

    def template(encoded: Any) -> list[str]:
        runs = groupby(zip(encoded.sequence_ids(), encoded.tokens(), strict=True), key=itemgetter(0))
        return [
            f"{name}:0"
            for text, run in runs
            for name in ([token for _, token in run] if text is None else [("$A", "$B")[text]])
        ]

    tokens = zip(probe.sequence_ids(), probe.tokens(), probe["input_ids"], strict=True)
    special = {token: number for text, token, number in tokens if text is None}
    backend.backend_tokenizer.post_processor = TemplateProcessing(
        single=template(backend("a")), pair=template(probe), special_tokens=list(special.items())
    )


class _Folder:
    """A reader of sentence-transformers' files that collects unsupported settings."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._problems: list[str] = []
        self._modules = self._read_modules()
        self._model = self._read(_MODEL_FILE)
        self.encoder = next(filter(None, map(self._read, (_ENCODER_FILE, *_EARLY_ENCODER_FILES))), {})

    @property
    def has_pooling(self) -> bool:
        return "Pooling" in dict(self._modules)

    def embedding_head(self, position_limit: int) -> dict[str, Any]:
        self._require_modules(["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"])
        self._check_settings("SentenceTransformer", "feature-extraction", "token_embeddings", "last_hidden_state")
        places = dict(self._modules)
        normalize = "Normalize" in places
        if normalize:
            file = Path(places["Normalize"], "config.json")
            usual = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
            self._require_usual(file, self._read(file), usual)
        head = {"task": "embed", "normalize": normalize, **self._pooling(Path(places["Pooling"], "config.json"))}
        similarity = self._model.get("similarity_fn_name") or "cosine"
        if similarity not in get_args(Similarity):
            self._problems.append(
                f"similarity_fn_name in {_MODEL_FILE} is {similarity!r}, "
                f"but Isotron supports only {', '.join(get_args(Similarity))}."
            )
        head |= {"similarity_fn_name": similarity, **self._prompts(), **self._truncation(position_limit)}
        self._raise_problems()
        return head

    def label_head(self, head: dict[str, Any], position_limit: int) -> dict[str, Any]:
        """Add a CrossEncoder's settings to the keys of a classifier or a tagger."""
        if self._modules:
            self._require_modules(["Transformer"])
            self._check_settings("CrossEncoder", *_CROSS_ENCODER_SETTINGS)
        head = head | self._truncation(position_limit)
        if head["task"] == "classify":
            head |= {"activation": self._activation(BertHead(**head)), **self._prompts()}
            if prompt := BertHead(**head).default_prompt:
                self._problems.append(
                    f"default_prompt_name puts {prompt!r} before every pair, which Isotron does only for embedding "
                    f"models. Put that in your texts, and remove the key from {_MODEL_FILE} in a copy of the folder."
                )
        self._raise_problems()
        return head

    def _activation(self, head: BertHead) -> str | None:
        """Return the name of the last step of `CrossEncoder.predict`, or None if the head implies it."""
        config = self._read("config.json")
        in_config = (config.get("sentence_transformers") or {}).get("activation_fn")
        paths = (self._model.get("activation_fn"), in_config or config.get("sbert_ce_default_activation_function"))
        # The library imports only torch's own classes. Like transformers' pipeline, it gives one output a sigmoid.
        usual = "Sigmoid" if len(head.labels) == 1 and head.problem_type != "regression" else "Identity"
        name = next((str(path).rpartition(".")[2] for path in paths if str(path).startswith("torch.")), usual)
        if name not in get_args(ScoreActivation):
            supported = ", ".join(get_args(ScoreActivation))
            self._problems.append(f"As a CrossEncoder it ends with a {name}, but Isotron supports only {supported}.")
        return None if name == head.usual_activation else name

    def _prompts(self) -> dict[str, Any]:
        prompts = self._model.get("prompts") or {}
        if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
            self._problems.append(f"prompts in {_MODEL_FILE} should map each name to a string.")
            return {}
        default = self._model.get("default_prompt_name")
        implied = (QUERY_PROMPT, DOCUMENT_PROMPTS[0])  # The library adds these two to every model, empty.
        if default not in (None, *prompts, *implied):
            self._problems.append(f"default_prompt_name in {_MODEL_FILE} is {default!r}, but no prompt has that name.")
        kept = {name: text or "" for name, text in prompts.items() if text or name not in implied or name == default}
        return {"prompts": kept, "default_prompt_name": default}

    def _truncation(self, position_limit: int) -> dict[str, Any]:
        side = self._read("tokenizer_config.json").get("truncation_side")
        return {
            "max_seq_length": self._max_length(position_limit),
            "truncation_method": "left" if side == "left" else "right",
        }

    def _require_modules(self, *supported: list[str]) -> None:
        kinds = [kind for kind, _ in self._modules]
        if kinds not in supported:
            choices = ", or ".join(" + ".join(each) for each in supported)
            self._problems.append(f"{MODULES_FILE} has {' + '.join(kinds)}, but Isotron supports only {choices}.")
        elif Path(self._modules[0][1]) != Path():
            self._problems.append(f"{MODULES_FILE} has its Transformer in {self._modules[0][1]}, and not beside it.")
        self._raise_problems()

    def _check_settings(self, model_type: str, task: str, output: str, their_output: str) -> None:
        usual = _encoder_settings(task, output, their_output)
        self._require_usual(_ENCODER_FILE, self.encoder, usual, ["max_seq_length", "do_lower_case", "unpad_inputs"])
        known = ["__version__", "prompts", "default_prompt_name", "similarity_fn_name", "activation_fn"]
        self._require_usual(_MODEL_FILE, self._model, {"model_type": model_type}, [*known, "keep_in_fp32_modules"])

    def _pooling(self, file: Path) -> dict[str, Any]:
        config = read_json(self._path / file)
        known = ["pooling_mode", "include_prompt", "embedding_dimension", "word_embedding_dimension"]
        self._require_usual(file, config, {}, [*known, *_POOLING_FLAGS.values()])
        modes = config.get("pooling_mode") or [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)]
        modes = (modes or ["mean"]) if isinstance(modes, list) else [modes]
        if len(modes) > 1 or modes[0] not in get_args(Pooling):
            self._problems.append(
                f"{file} pools by {' and '.join(map(str, modes))}, "
                f"but Isotron supports only one of {', '.join(get_args(Pooling))}."
            )
        return {"pooling": modes[0], "include_prompt": bool(config.get("include_prompt", True))}

    def _max_length(self, position_limit: int) -> int | None:
        """Read the maximum length, which newer versions of the library keep in the tokenizer's config."""
        length = self.encoder.get("max_seq_length")
        if length is None:
            length = self._read("tokenizer_config.json").get("model_max_length")
            return length if isinstance(length, int) and 0 < length < position_limit else None
        if not isinstance(length, int) or length < 1:
            raise IsotronError(
                f"max_seq_length in {self._path / _ENCODER_FILE} is {length!r}, but should be 1 or more."
            )
        return min(length, position_limit)

    def _require_usual(
        self, file: str | Path, values: Mapping[str, Any], usual: Mapping[str, Any], known: Collection[str] = ()
    ) -> None:
        for key, value in values.items():
            if value and key not in known and value != usual.get(key):
                self._problems.append(f"{key} in {file} is {value!r}, which Isotron does not support.")

    def _raise_problems(self) -> None:
        raise_problems(f"The sentence-transformers model in {self._path} has unsupported settings", self._problems)

    def _read(self, file: str | Path) -> dict[str, Any]:
        return read_json(self._path / file) if (self._path / file).exists() else {}

    def _read_modules(self) -> list[tuple[str, str]]:
        """List each module's class and folder. The library's classes lose their import paths, which vary by version."""
        path = self._path / MODULES_FILE
        if not path.exists():
            return []
        try:
            listed = read_json_value(path)
            return [(_class_name(module["type"]), str(module["path"])) for module in listed]
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise IsotronError(f"{path} should hold a JSON list of modules, each with a type and a path.") from error


def _encoder_settings(task: str, output: str, their_output: str) -> dict[str, Any]:
    return {
        "transformer_task": task,
        "module_output_name": output,
        "modality_config": {"text": {"method": "forward", "method_output_name": their_output}},
    }


def _class_name(full_name: str) -> str:
    return full_name.rpartition(".")[2] if full_name.startswith("sentence_transformers.") else full_name


def _position_limit(architecture: Mapping[str, Any]) -> int:
    return architecture["max_position_embeddings"] - architecture.get("position_offset", 0)


def cross_encoder_config(head: BertHead) -> dict[str, Any]:
    """Return the keys of config.json that name a CrossEncoder's activation, if it is not the library's default."""
    name = head.activation or head.usual_activation
    is_default = name == ("Sigmoid" if len(head.labels) == 1 else "Identity") and head.activation is None
    if head.task != "classify" or is_default:
        return {}
    module = "linear" if name == "Identity" else "activation"
    return {"sbert_ce_default_activation_function": f"torch.nn.modules.{module}.{name}"}


def write_modules(folder: Path, architecture: BertArchitecture) -> None:
    """Write sentence-transformers' files for an embedding model, or for a CrossEncoder that has prompts."""
    head = architecture.head
    if head is None or not (head.task == "embed" or head.prompts):
        return
    places = {"Transformer": ""}
    prompts = {"prompts": head.prompts, "default_prompt_name": head.default_prompt_name}
    files: dict[str, Any]
    if head.task == "embed":
        # This is the form of the library's version 2, which later ones read too. Early versions know only these
        # flags, and pool by the mean unless its flag is false.
        places |= {"Pooling": "1_Pooling"} | ({"Normalize": "2_Normalize"} if head.normalize else {})
        modes = dict.fromkeys(["cls", "mean", "max", head.pooling])
        files = {
            _ENCODER_FILE: {"max_seq_length": head.max_seq_length, "do_lower_case": False},
            _MODEL_FILE: {**prompts, "similarity_fn_name": head.similarity_fn_name},
            "1_Pooling/config.json": {
                "word_embedding_dimension": architecture.hidden_size,
                **{_POOLING_FLAGS[mode]: mode == head.pooling for mode in modes},
                **({} if head.include_prompt else {"include_prompt": False}),
            },
        }
    else:
        files = {
            _ENCODER_FILE: _encoder_settings(*_CROSS_ENCODER_SETTINGS),
            _MODEL_FILE: {"model_type": "CrossEncoder", **prompts},
        }
    files[MODULES_FILE] = [
        {"idx": number, "name": str(number), "path": place, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, place) in enumerate(places.items())
    ]
    for place in places.values():
        (folder / place).mkdir(exist_ok=True)
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values, indent=2))
