"""Builds transformers tokenizers from the bare vocabularies and SentencePiece models that Megatron and NeMo use."""

from pathlib import Path
from typing import Any

from isotron.configs.model import TokenizerConfig
from isotron.data.records.record import require_file
from isotron.errors import IsotronError


def from_files(config: TokenizerConfig) -> Any:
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
