"""Commands that build no network leave the training stack alone, and a wrong file name does not even import torch."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from isotron.commands.main import COMMANDS, main
from isotron.data.corpus.indexed import IndexedCorpus, write_corpus
from tests.support.runs import UNEVEN_ROWS, write_jsonl

FIXTURES = Path(__file__).parents[1] / "fixtures"
SFT = "--config-name gpt_sft model.data.train_ds.file_names=rows.jsonl"
PROGRAM = """
import json, sys
from isotron.commands.main import main

errors = []
for command in sys.argv[1:]:
    try:
        errors.append(main(command.split()))
    except SystemExit as stop:
        errors.append(stop.code)
print(json.dumps([errors, list(sys.modules)]))
"""


def in_a_fresh_python(commands):
    """Return each command's error or None, the modules that were imported, and the output."""
    result = subprocess.run([sys.executable, "-c", PROGRAM, *commands], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    output, _, last_line = result.stdout.rstrip().rpartition("\n")
    return *json.loads(last_line), output


def test_help_and_wrong_file_names_do_not_import_torch(monkeypatch):
    write_jsonl("rows.jsonl", UNEVEN_ROWS)
    shutil.copytree(FIXTURES / "format-5/gpt", "run/model")
    # An earlier run in the same folder must not make the next job's typo slow.
    main(f"train {SFT} trainer.max_steps=1 exp_manager.explicit_log_dir=earlier".split())
    mistakes = [
        f"train {SFT} model.data.train_ds.file_names=[row.jsonl,*.csv] trainer.devices=2",
        f"train {SFT} model.data.train_ds.file_names=row.jsonl exp_manager.explicit_log_dir=earlier",
        f"train {SFT} model.restore_from_path=run",
        f"train {SFT} model.peft.peft_scheme=lora model.peft.restore_from_path=adapter",
        f"train {SFT} model.tokenizer.library=sentencepiece model.tokenizer.model=a.model",
        "train --config-name gpt_dpo model.reference_path=org/name",
        "train --config-name neva_sft model.data.data_path=chats.json",
        "train --config-path . --config-name mine",
        f"validate {SFT} split=test model.data.test_ds.file_names=run",
        "plan --config-name gpt_pretrain model.data.data_prefix=corpus",
        f"verify {SFT} model.restore_from_path=a.nemo trainer.devices=1",
        f"check-data {SFT} model.data.train_ds.file_names=a.csv model.data.test_ds.file_names=b.csv",
        "generate missing Hello",
        "export run/modle out",
        "preprocess --input a.txt --output-prefix corpus --tokenizer-library byte-level",
    ]
    predictions = ["predict none rows.jsonl a.csv", "predict run row.jsonl a.csv", "predict run rows.jsonl rows.jsonl"]
    (_, *errors), modules, output = in_a_fresh_python(["--help", *predictions, *mistakes])
    for words in ("it does not exist (MODEL)", "Did you mean rows.jsonl?", "the input too"):
        assert words in errors.pop(0)
    assert "torch" not in modules
    assert all(name in output for name in COMMANDS)

    # Opening the files gives the same messages.
    for check in ("hydra_app.require_files", "generate.require_local_model", "export.require_local_model"):
        monkeypatch.setattr(f"isotron.commands.{check}", lambda *_: None)
    for command, early in zip(mistakes, errors, strict=True):
        with pytest.raises(SystemExit) as late:
            main(command.split())
        assert early == late.value.code


def test_a_missing_file_that_the_command_does_not_read_is_no_mistake():
    write_jsonl("rows.jsonl", UNEVEN_ROWS)
    unread = "model.data.test_ds.file_names=a.csv model.data.validation_ds.file_names=b.csv trainer.limit_val_batches=0"
    main(f"train {SFT} {unread} trainer.max_steps=1".split())
    main(f"validate {SFT} model.data.train_ds.file_names=a.csv model.data.validation_ds.file_names=rows.jsonl".split())


def test_check_data_reports_on_the_good_files_before_it_lists_a_wrong_name(capsys):
    write_jsonl("rows.jsonl", UNEVEN_ROWS)
    with pytest.raises(SystemExit, match=r"b\.csv does not exist"):
        main(f"check-data {SFT} model.data.test_ds.file_names=b.csv".split())
    assert "train: rows.jsonl" in capsys.readouterr().out


def test_a_run_resumes_after_its_data_has_moved_with_it_and_its_starting_weights_are_gone(llama, capsys):
    shutil.copytree(llama, "before/start")
    rows = Path(write_jsonl("before/rows.jsonl", UNEVEN_ROWS)).absolute()
    job = f"train {SFT} model.data.train_ds.file_names={rows} model.restore_from_path={rows.with_name('start')}"
    main(f"{job} exp_manager.explicit_log_dir=before/run trainer.max_steps=1".split())
    shutil.rmtree("before/start")
    Path("before").rename("after")
    main(f"{job} exp_manager.explicit_log_dir=after/run trainer.max_steps=2".split())
    assert "Finished at step 2" in capsys.readouterr().out


def test_check_data_export_and_preprocess_do_not_import_the_training_stack(llama):
    write_jsonl("rows.jsonl", UNEVEN_ROWS)
    Path("a.txt").write_text("A document of some length, to fill a window. " * 9 + "\n\nAnother one.")
    shutil.copytree(llama, "llama")
    shutil.copytree(FIXTURES / "format-5", "saved")
    shutil.copytree(FIXTURES / "checkpoint-3/run", "run")
    corpus = "model.data.data_prefix=a_text_document model.data.splits_string='1,0,0'"
    commands = [
        "preprocess --input a.txt --output-prefix a --tokenizer-library byte-level",
        f"check-data --config-name gpt_pretrain {corpus}",
        f"check-data {SFT} model.restore_from_path=llama model.peft.peft_scheme=lora",
        *(f"check-data --config-name {recipe}" for recipe in ("gpt_dpo", "bert_classify", "t5_sft", "neva_sft")),
        "export llama a --format isotron",
        "export saved/dpo-lora b --format peft",
        "export saved/embedder c",
        f"export {min(Path('run/checkpoints').glob('step-*'))} d --format isotron",
    ]
    errors, modules, output = in_a_fresh_python(commands)
    assert errors == [None] * len(commands)
    assert "shared prefixes save" in output
    heavy = ("lightning", "megatron", "triton", "torch._dynamo", "transformers.modeling_utils")
    assert [name for name in heavy if name in modules] == []


@pytest.mark.parametrize("vocab_size", [300, 65499, 65500, 200_000])
def test_a_corpus_has_the_bytes_that_megatron_core_writes(vocab_size):
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    documents = [[[1, 2, vocab_size - 1]], [[4], [5, 6]], [[7]]]
    builder = IndexedDatasetBuilder("theirs.bin", DType.optimal_dtype(vocab_size))
    with write_corpus("ours", vocab_size) as writer:
        for document in documents:
            writer.add(document)
            builder.add_document(np.concatenate(document), list(map(len, document)))
    builder.finalize("theirs.idx")
    for suffix in (".bin", ".idx"):
        assert Path(f"ours{suffix}").read_bytes() == Path(f"theirs{suffix}").read_bytes()
    corpus = IndexedCorpus("theirs", "key")
    assert corpus.tokens.tolist() == [1, 2, vocab_size - 1, 4, 5, 6, 7]
    assert corpus.document_starts.tolist() == [0, 3, 6, 7]
