"""Loads and wraps tokenizers: Hugging Face's, Megatron's and NeMo's bare files, and a byte-level one with no files."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from tokenizers.models import BPE

from isotron.configs.files import check_tokenizer_settings
from isotron.configs.model import MEGATRON_TOKENIZERS, TokenizerConfig
from isotron.data.records.record import require_file
from isotron.errors import IsotronError, first_line
from isotron.hub import cached_in_an_outage

HUB_SCHEME = "hf://"
VOCABULARY_FILES = (
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
)
"""Files that transformers neither needs nor saves if there is a tokenizer.json. Tools like llama.cpp read them."""
SOURCE_CLASS = "source_tokenizer_class"
"""The key in a saved tokenizer_config.json that stores the original class, for exports."""
USER_TOKENS = "user_added_tokens"
"""The key in a saved tokenizer_config.json that lists the tokens of `model.tokenizer.add_tokens`."""
_SENTINEL = "<extra_id_{}>"
_STOP_IDS = "further_stop_ids"
_PROMPT_TEMPLATE = "prompt_template"


class Tokenizer:
    """Wraps a transformers tokenizer, `backend`, with NeMo's method names."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        if backend.is_fast and isinstance(backend.backend_tokenizer.model, BPE):
            backend.clean_up_tokenization_spaces = False  # transformers ignores it for BPE, and warns if it is set.
        self.vocab_size: int = max(backend.get_vocab().values()) + 1
        # As in NeMo, a BERT tokenizer's [CLS] and [SEP] stand in for BOS and EOS.
        self.bos_id: int | None = backend.bos_token_id if backend.bos_token else backend.cls_token_id
        self.eos_id: int | None = backend.eos_token_id if backend.eos_token else backend.sep_token_id

    def text_to_ids(self, text: str) -> list[int]:
        """Tokenize `text` without adding special tokens."""
        return self.texts_to_ids([text])[0]

    def texts_to_ids(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        encoded = self.backend(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return encoded["input_ids"]

    def texts_to_ids_and_offsets(self, texts: Sequence[str]) -> list[tuple[list[int], list[tuple[int, int]]]]:
        """Tokenize each text, and return its tokens with their character offsets."""
        if not texts:
            return []
        encoded = self.backend(list(texts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if "offset_mapping" not in encoded:
            raise IsotronError("Conversations need a tokenizer that reports offsets: one with a tokenizer.json.")
        return list(zip(encoded["input_ids"], encoded["offset_mapping"], strict=True))

    @property
    def sentinel_ids(self) -> list[int]:
        vocabulary = self.backend.get_vocab()
        return [vocabulary[name] for name in takewhile(vocabulary.__contains__, map(_SENTINEL.format, count()))]

    def ids_to_text(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids))

    def fingerprint(self) -> str:
        backend = self.backend
        if backend.is_fast:
            core = json.loads(backend.backend_tokenizer.to_str())
            del core["padding"], core["truncation"]  # transformers sets these anew for each call.
        else:
            core = [backend.get_vocab(), backend.init_kwargs, getattr(backend, "own_files", None)]
        parts = [core, backend.chat_template, backend.special_tokens_map, backend.split_special_tokens]
        parts += [prompt_template_of(self), *backend.init_kwargs.get(USER_TOKENS, [])]
        versions = [version(package) for package in ("tokenizers", "transformers")]
        return hashlib.sha256(json.dumps([*parts, *versions], sort_keys=True, default=str).encode()).hexdigest()


def adds_bos(tokenizer: Tokenizer) -> bool:
    return tokenizer.backend("a")["input_ids"][:1] == [tokenizer.bos_id]


def set_adds_bos(tokenizer: Tokenizer, wanted: bool) -> None:
    """Set whether the tokenizer itself adds BOS, so that a saved or exported model is prompted as it was trained."""
    if adds_bos(tokenizer) != wanted and tokenizer.backend.bos_token:
        adds_eos = tokenizer.backend("a")["input_ids"][-1:] == [tokenizer.eos_id]
        tokenizer.backend.add_eos_token = adds_eos
        tokenizer.backend.add_bos_token = wanted


def stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Return EOS and the other tokens with which the model ends an answer."""
    ids = [tokenizer.eos_id, *tokenizer.backend.init_kwargs.get(_STOP_IDS, [])]
    return list(dict.fromkeys(each for each in ids if each is not None))


def add_stop_ids(tokenizer: Tokenizer, ids: Sequence[int]) -> None:
    """Store more stop tokens in the tokenizer, so that they are saved with it."""
    if extra := [each for each in dict.fromkeys([*stop_ids(tokenizer), *ids]) if each != tokenizer.eos_id]:
        tokenizer.backend.init_kwargs[_STOP_IDS] = extra


def prompt_template_of(tokenizer: Tokenizer) -> str | None:
    """Return the prompt template that the model was last trained with."""
    template = tokenizer.backend.init_kwargs.get(_PROMPT_TEMPLATE)
    return template if isinstance(template, str) else None


def set_prompt_template(tokenizer: Tokenizer, template: str) -> None:
    """Store the prompt template in the tokenizer, so that it is saved like a chat template."""
    tokenizer.backend.init_kwargs[_PROMPT_TEMPLATE] = template


def special_token(wanted: bool, token_id: int | None, key: str) -> list[int]:
    if not wanted:
        return []
    if token_id is None:
        raise IsotronError(f"{key} is true, but the tokenizer has no such token. Set it to false.")
    return [token_id]


def with_special_tokens(tokenizer: Tokenizer, by_role: Mapping[str, str], sentinels: int) -> Tokenizer:
    """Append the special tokens and sentinels that the tokenizer lacks to its vocabulary."""
    backend = tokenizer.backend
    missing = {role: token for role, token in by_role.items() if getattr(backend, role) is None}
    if not missing and not sentinels:
        return tokenizer
    backend.add_special_tokens(missing)
    backend.add_tokens([_SENTINEL.format(i) for i in range(len(tokenizer.sentinel_ids), sentinels)], True)
    return Tokenizer(backend)


def configured_tokenizer(config: TokenizerConfig) -> Tokenizer:
    if config.model or config.vocab_file:
        return Tokenizer(_from_files(config))
    return load_tokenizer(MEGATRON_TOKENIZERS.get(config.type, config.type)) if config.type else byte_tokenizer()


def load_tokenizer(source: str | Path) -> Tokenizer:
    """Load a tokenizer from a folder or the Hugging Face Hub, without running any code that comes with it."""
    from transformers import AutoTokenizer

    name = str(source).removeprefix(HUB_SCHEME)
    with cached_in_an_outage(name):
        check_tokenizer_settings(name)
        try:
            automatic = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            backend = _verbatim(automatic, name)
            _remember_source(backend, type(automatic), name)
        except Exception as error:  # Each file format has its own parser, and each parser its own errors.
            raise IsotronError(
                f"Cannot load a tokenizer from {source}: {first_line(error)}\n"
                "Name a Hugging Face tokenizer or its folder in model.tokenizer.type."
            ) from error
    if not backend.get_vocab().keys() - set(backend.all_special_tokens):
        # Given a config.json and no vocabulary, transformers makes up an empty tokenizer.
        raise IsotronError(f"{source} has no tokenizer files. Name a tokenizer in model.tokenizer.type.")
    return Tokenizer(backend)


def save_vocabulary(backend: Any, folder: Path) -> None:
    """Write the vocabulary files that the tokenizer came with, which `save_pretrained` leaves out."""
    _write_files(getattr(backend, "own_files", {}), str(folder))


def _verbatim(backend: Any, name: str) -> Any:
    """Reload a tokenizer with the generic class, which follows tokenizer.json exactly.

    Model-specific classes replace the file's steps with their own. Their defaults, such as GPT-2's EOS, carry over.
    """
    from transformers import PreTrainedTokenizerFast
    from transformers.utils import cached_file

    path = backend.is_fast and cached_file(name, "tokenizer.json", _raise_exceptions_for_missing_entries=False)
    if not path:
        return backend
    verbatim = backend
    if type(backend) is not PreTrainedTokenizerFast:
        known = {key: getattr(backend, key) for key in ("model_input_names", "padding_side", "extra_special_tokens")}
        verbatim = PreTrainedTokenizerFast.from_pretrained(name, **known, **backend.special_tokens_map)
    has_post_processor = json.loads(Path(path).read_bytes()).get("post_processor") is not None
    wants_bos = backend("a")["input_ids"][:1] == [backend.bos_token_id]
    if wants_bos and verbatim("a")["input_ids"][:1] != [backend.bos_token_id]:
        verbatim.add_bos_token = True  # Only tokenizer_config.json asks for it.
    elif not wants_bos and not has_post_processor:
        verbatim.backend_tokenizer.post_processor = None  # transformers has added one that does nothing.
    return verbatim


def _remember_source(backend: Any, own_class: Any, name: str) -> None:
    """Keep the tokenizer's class and vocabulary files, since its folder may be gone when the model is saved."""
    from transformers.models.auto.tokenization_auto import get_tokenizer_config
    from transformers.utils import cached_file

    names = VOCABULARY_FILES if backend.is_fast else backend.vocab_files_names.values()
    paths = {each: cached_file(name, each, _raise_exceptions_for_missing_entries=False) for each in names}
    backend.own_files = {each: Path(path).read_bytes() for each, path in paths.items() if path}
    if backend.is_fast:
        declared = get_tokenizer_config(name).get("tokenizer_class")
        backend.init_kwargs.setdefault(SOURCE_CLASS, declared or own_class.__name__)
    else:  # BERTweet's class writes its merges in a form that it then misreads, and others copy from the folder.
        backend.save_vocabulary = partial(_write_files, backend.own_files)


def _write_files(files: Mapping[str, bytes], save_directory: str, filename_prefix: None = None) -> tuple[str, ...]:
    for name, content in files.items():
        Path(save_directory, name).write_bytes(content)
    return tuple(str(Path(save_directory, name)) for name in files)


def byte_tokenizer() -> Tokenizer:
    """Build a tokenizer with one token for each UTF-8 byte, followed by BOS and EOS."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<|bos|>", eos_token="<|eos|>"))


def _from_files(config: TokenizerConfig) -> Any:
    """Build a transformers tokenizer from a bare vocabulary or a SentencePiece model."""
    paths = {
        key: Path(name).expanduser() for key in ("model", "vocab_file", "merge_file") if (name := getattr(config, key))
    }
    for key, path in paths.items():
        require_file(path, f"model.tokenizer.{key}")
    try:
        backend = _sentencepiece(paths["model"]) if config.model else _megatron(str(config.type), paths)
    except Exception as error:  # Each file format has its own parser, and each parser its own errors.
        raise IsotronError(f"Cannot load a tokenizer from {' and '.join(map(str, paths.values()))}: {error}") from error
    vocabulary = "vocab.json" if config.type == "GPT2BPETokenizer" else "vocab.txt"
    names = {"model": "tokenizer.model", "vocab_file": vocabulary, "merge_file": "merges.txt"}
    backend.own_files = {names[key]: path.read_bytes() for key, path in paths.items()}
    return backend


def _megatron(kind: str, paths: dict[str, Path]) -> Any:
    import transformers
    from tokenizers.models import BPE, WordPiece

    if kind == "GPT2BPETokenizer":
        return transformers.GPT2Tokenizer(*BPE.read_file(str(paths["vocab_file"]), str(paths["merge_file"])))
    return transformers.BertTokenizer(WordPiece.read_file(str(paths["vocab_file"])), do_lower_case="Lower" in kind)


def _sentencepiece(path: Path) -> Any:
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import import_protobuf
    from transformers.tokenization_utils_base import generate_merges

    # A process can load only one copy of the protobuf definition, so use transformers' copy.
    proto = import_protobuf().ModelProto.FromString(path.read_bytes())
    trainer = proto.trainer_spec
    spec = proto.normalizer_spec
    scores = [(each.piece, each.score) for each in proto.pieces]
    roles = {
        f"{role}_token": scores[i][0]
        for role in ("unk", "bos", "eos", "pad")
        if (i := getattr(trainer, f"{role}_id")) >= 0
    }
    if trainer.model_type == trainer.UNIGRAM:
        core = Tokenizer(models.Unigram(scores, trainer.unk_id, trainer.byte_fallback))
    elif trainer.model_type == trainer.BPE:
        ids = {piece: i for i, (piece, _) in enumerate(scores)}
        options = {"unk_token": roles["unk_token"], "fuse_unk": True, "byte_fallback": trainer.byte_fallback}
        core = Tokenizer(models.BPE(ids, generate_merges(ids, dict(scores)), **options))
    else:
        raise ValueError("only unigram and BPE models are supported.")

    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        outer = " +$" if spec.add_dummy_prefix else "^ +| +$"  # A leading space stands in for the prefix.
        steps += [normalizers.Replace(Regex(outer), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    core.normalizer = normalizers.Sequence(steps)
    core.pre_tokenizer = pre_tokenizers.Metaspace(
        prepend_scheme="first" if spec.add_dummy_prefix else "never", split=False
    )
    spaces = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*spaces, decoders.Strip(left=int(spec.add_dummy_prefix))])
    core.add_tokens(
        [AddedToken(each.piece, normalized=False) for each in proto.pieces if each.type == each.USER_DEFINED]
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, **roles)
