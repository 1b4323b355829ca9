"""Real checkpoints from the Hub. Run them with `make test-download`."""

import pytest
from huggingface_hub import snapshot_download

from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, on_rows, take_steps, write_jsonl

pytestmark = pytest.mark.download


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_a_step_equals_transformers(name):
    (step,) = take_steps(
        "gpt_sft", f"model.restore_from_path=hf://{name}", *on_rows(write_jsonl("rows.jsonl", UNEVEN_ROWS))
    )
    folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    reference.expected_step(folder, UNEVEN_ROWS).check(step, tolerance=1e-4)
