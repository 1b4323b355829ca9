"""`isotron preprocess` tokenizes text or records into a corpus for pretraining."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from isotron.commands.console import configure_console, output
from isotron.commands.main import COMMANDS
from isotron.configs.data import text_codec
from isotron.configs.model import TokenizerConfig
from isotron.data.records.record import require_file
from isotron.errors import IsotronError


def main(arguments: Sequence[str]) -> None:
    options = _parser().parse_args(arguments)
    named = TokenizerConfig(
        library=options.tokenizer_library,
        type=options.tokenizer_type,
        model=options.tokenizer_model,
        vocab_file=options.vocab_file,
        merge_file=options.merge_file,
    )
    if problem := next(named.problems(), None):
        flags = re.sub(r"model\.tokenizer\.(\w+)_file", r"--\1-file", problem).replace(
            "model.tokenizer.", "--tokenizer-"
        )
        raise IsotronError(flags.replace("null", "out"))
    for path in options.input:
        require_file(path, "--input")
    if options.workers is not None:
        os.environ["RAYON_NUM_THREADS"] = str(options.workers)

    configure_console()
    from isotron.data.corpus.preprocess import preprocess
    from isotron.data.text.tokenizer import configured_tokenizer

    tokenizer = configured_tokenizer(named)
    for key in options.json_keys:
        switches = {"append_eod": options.append_eod, "split_sentences": options.split_sentences}
        written = preprocess(
            options.input, key, options.output_prefix, tokenizer, encoding=options.encoding, **switches
        )
        skipped = f", leaving out {written.empty_documents:,} empty ones" if written.empty_documents else ""
        output.print(f"Wrote {written.tokens:,} tokens in {written.documents:,} documents{skipped}.")
        if earlier := written.earlier_prefix:
            output.print(f"A different corpus had that name. It is now {earlier}, which you can delete.")
        output.print(f"Train on them with model.data.data_prefix={written.prefix}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="isotron preprocess", description=COMMANDS["preprocess"])
    add = parser.add_argument
    add(
        "--input",
        type=Path,
        nargs="+",
        required=True,
        help="files with a document in each record, or .txt files with blank lines between documents",
    )
    add("--encoding", type=text_codec, help="of the input, such as latin-1; by default UTF-8, or UTF-16 or UTF-32")
    add("--output-prefix", required=True, help="writes PREFIX_text_document.bin and .idx")
    add("--json-keys", nargs="+", default=["text"], help="the fields to tokenize, each into a pair of its own")
    add("--tokenizer-type", help="a Hugging Face tokenizer's name or folder")
    add(
        "--tokenizer-library", choices=["huggingface", "byte-level", "megatron", "sentencepiece"], default="huggingface"
    )
    add("--tokenizer-model", help="for sentencepiece")
    add("--vocab-file", help="for megatron")
    add("--merge-file", help="for megatron's GPT2BPETokenizer")
    add("--dataset-impl", choices=["mmap"], help="the only one there is")
    add("--append-eod", action="store_true", help="end each document with the tokenizer's EOS")
    add("--split-sentences", action="store_true", help="for BERT; writes PREFIX_text_sentence.bin and .idx")
    add("--workers", type=int, help="tokenizer threads; by default one for each core")
    return parser
