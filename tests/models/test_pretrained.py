"""Real checkpoints from the Hub. Run them with `make test-download`."""

import pytest
import transformers
from huggingface_hub import snapshot_download

from isotron.models import MegatronBertModel, MegatronT5Model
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


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_t5_answers_as_in_transformers(name):
    prompt, model = "translate English to German: The house is small.", MegatronT5Model.restore_from(f"hf://{name}")
    inputs = model.tokenizer.backend(prompt, return_tensors="pt")
    expected = transformers.T5ForConditionalGeneration.from_pretrained(name).generate(**inputs, max_new_tokens=30)
    assert model.generate([prompt])["token_ids"] == expected[:, 1:].tolist()


def test_bert_fills_a_mask():
    model = MegatronBertModel.restore_from("hf://google-bert/bert-base-uncased")
    assert model.fill_mask(["Paris is the capital of [MASK]."])[0][0][0]["token"] == "france"
