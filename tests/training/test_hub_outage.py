"""A run whose model, tokenizer and data come from the Hub resumes while the Hub is down."""

import json

import huggingface_hub

from isotron import hub
from tests.support.hub import as_the_only_hub
from tests.support.resuming import steps_kept
from tests.support.runs import UNEVEN_ROWS, train

SETTINGS = [
    "model.restore_from_path=hf://org/model",
    "model.tokenizer.type=org/model",
    "model.data.train_ds.file_names=hf://datasets/org/rows",
    "model.data.validation_ds.file_names='hf://datasets/org/rows/*.jsonl'",
    "model.global_batch_size=2",
    "trainer.val_check_interval=1",
]


def test_a_run_resumes_from_the_cache_after_one_request(llama, monkeypatch, tmp_path, caplog):
    rows = "".join(json.dumps(row) + "\n" for row in UNEVEN_ROWS).encode()
    files = {path.name: path.read_bytes() for path in llama.iterdir()}
    repositories = {"org/model": {"main": files}, "org/rows": {"main": {"train.jsonl": rows}}}
    with as_the_only_hub(repositories, monkeypatch, tmp_path) as server:
        train("gpt_sft", "run", *SETTINGS, "trainer.max_steps=1")
        monkeypatch.setattr(hub, "ANSWER_SECONDS", 0.5)
        for steps, outage in ((2, 503), (3, "hangs")):
            monkeypatch.setattr(hub, "_last_outage", {})
            server.outage, server.requests = outage, 0
            caplog.clear()
            train("gpt_sft", "run", *SETTINGS, f"trainer.max_steps={steps}")
            assert server.requests <= 1
            assert steps_kept("run")[-1] == steps
            assert caplog.text.count("Hub does not answer") == 1
            assert not huggingface_hub.constants.HF_HUB_OFFLINE
