"""A download shows its progress, and one that is already cached prints nothing."""

import io
import json
import logging

import datasets
import pytest

from isotron.convert.location import locate
from isotron.data.records.readers.sources import open_records
from isotron.data.text.tokenizer import load_tokenizer
from tests.support.hub import as_the_only_hub


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def shown_by(monkeypatch, caplog):
    """Call a function with a terminal for stderr and with the libraries' bars on, and return all that it shows."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_PROGRESS_BARS", None)
    caplog.set_level(logging.INFO, "isotron")

    def shown(action):
        caplog.clear()
        with monkeypatch.context() as patch:
            patch.setattr("sys.stderr", terminal := Terminal())
            action()
        return terminal.getvalue() + "".join(caplog.messages)

    return shown


def test_a_model_shows_progress_only_the_first_time(llama, shown_by, monkeypatch, tmp_path):
    files = {path.name: path.read_bytes() for path in llama.iterdir()} | {"large.bin": bytes(2**20)}

    def fetch():
        locate("hf://org/name").with_files("large.bin")
        load_tokenizer("hf://org/name")

    with as_the_only_hub({"org/name": {"main": files}}, monkeypatch, tmp_path):
        first = shown_by(fetch)
        assert "100%" in first
        assert "Downloading org/name" in first
        assert shown_by(fetch) == ""


def test_a_data_set_of_many_files_shows_progress_only_the_first_time(shown_by, monkeypatch, tmp_path):
    """The library shows its loading bars from 17 files on."""
    rows = [{"text": str(number)} for number in range(17)]
    datasets.Dataset.from_list(rows).save_to_disk("saved", num_shards=17)
    files = {f"train-{number}.jsonl": json.dumps(row).encode() for number, row in enumerate(rows)}
    monkeypatch.setattr("datasets.config.HF_DATASETS_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setitem(datasets.enable_progress_bars.__globals__, "HF_DATASETS_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setitem(datasets.enable_progress_bars.__globals__, "_hf_datasets_progress_bars_disabled", False)
    with as_the_only_hub({"org/rows": {"main": files}}, monkeypatch, tmp_path):
        assert "Generating train split" in shown_by(lambda: open_records("hf://datasets/org/rows", "key"))
        for name in ("hf://datasets/org/rows", "hf://datasets/org/rows/train-1.jsonl", "saved"):
            shown_by(lambda name=name: open_records(name, "key"))
            assert shown_by(lambda name=name: open_records(name, "key")) == ""
    assert not datasets.are_progress_bars_disabled()
