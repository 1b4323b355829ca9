"""peft's resized, copied and untied embeddings, and DoRA, against the model that peft loads."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from isotron import IsotronError
from isotron.commands.main import main
from isotron.convert import lazy
from tests.support import reference
from tests.support.runs import bare_model
from tests.support.tasks import TASKS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft warns about tied and resized embeddings.

BOTH = ["embed_tokens", "lm_head"]
DORA = {"use_dora": True}
CLASSES = {
    "tied": transformers.LlamaForCausalLM,
    "untied": transformers.LlamaForCausalLM,
    "gpt2": transformers.GPT2LMHeadModel,
    "bert": transformers.BertForMaskedLM,
    "t5": transformers.T5ForConditionalGeneration,
}
CASES = {
    "resized": ("tied", 3, {}),
    "shrunk": ("untied", -1, {}),
    "copies": ("untied", 3, {"modules_to_save": BOTH}),
    "copies that untie": ("tied", 3, {"modules_to_save": BOTH}),
    "a copy of the input": ("tied", 3, {"modules_to_save": ["embed_tokens"]}),
    "a copy of the output": ("gpt2", 0, {"modules_to_save": ["lm_head"]}),
    "copies that stay tied": ("tied", 3, {"modules_to_save": BOTH, "ensure_weight_tying": True}),
    "adapters that untie": ("tied", 3, {"target_modules": ["q_proj", *BOTH]}),
    "adapters that stay tied": ("tied", 3, {"target_modules": ["q_proj", *BOTH], "ensure_weight_tying": True}),
    "rows": ("tied", 3, {"trainable_token_indices": [260, 261]}),
    "resized bert": ("bert", 3, {}),
    "bert's head": ("bert", 3, {"modules_to_save": ["word_embeddings", "decoder"]}),
    "resized t5": ("t5", 3, {"modules_to_save": ["lm_head"]}),
    "dora": ("untied", 0, {**DORA, "target_modules": ["q_proj", "v_proj", "up_proj", *BOTH], "use_rslora": True}),
    "dora with rows": ("tied", 3, {**DORA, "trainable_token_indices": [261]}),
    "dora on gpt2": ("gpt2", 0, {**DORA, "target_modules": ["c_attn", "c_fc", "wte"]}),
    "dora on bert": ("bert", 0, {**DORA, "target_modules": ["query", "dense", "position_embeddings"]}),
    "dora on t5": ("t5", 0, DORA),
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bases")
    small = {"num_hidden_layers": 1}
    return {
        "tied": reference.save_tiny_model("llama", folder / "tied", **small),
        "untied": reference.save_tiny_model("llama-untied-biased", folder / "untied", **small),
        "gpt2": reference.save_tiny_model("gpt2", folder / "gpt2", n_layer=1),
        **{name: TASKS[name](folder / name).source for name in ("bert", "t5")},
    }


def logits(model, size):
    ids = torch.tensor([[5, size - 1, 9, size - 2]])
    return model.eval()(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})).logits


def save_theirs(bases, case):
    """Save adapters, and return the logits of the model that peft makes of them, and its vocabulary's size."""
    name, added, options = CASES[case]

    def resized_base():
        model = CLASSES[name].from_pretrained(bases[name], attn_implementation="eager")
        if added:
            model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
        return model

    torch.manual_seed(0)
    model = peft.get_peft_model(resized_base(), peft.LoraConfig(r=4, **options))
    for parameter in model.parameters():
        parameter.data += 0.05 * parameter.requires_grad * torch.randn_like(parameter)
    model.save_pretrained("theirs")
    size = model.config.vocab_size
    return logits(peft.PeftModel.from_pretrained(resized_base(), "theirs").double(), size), size


@pytest.mark.parametrize("case", CASES)
def test_the_merged_model_gives_pefts_logits(bases, case, monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", 700)
    expected, size = save_theirs(bases, case)
    main(["export", "theirs", "merged"])
    merged = reference.load("merged", CLASSES[CASES[case][0]])
    reference.assert_close(logits(merged, size), expected)
    if "stay tied" in case:
        assert merged.config.tie_word_embeddings


def test_training_goes_on_from_adapters_that_untie(bases):
    expected, size = save_theirs(bases, "a copy of the input")
    bare_model("gpt_sft", "model.peft.restore_from_path=theirs").save_to("ours")
    main(["export", "ours", "again", "--format", "peft"])
    reference.assert_close(logits(peft.AutoPeftModelForCausalLM.from_pretrained("again"), size), expected)


def test_training_goes_on_from_dora_as_the_message_says(bases):
    expected, size = save_theirs(bases, "dora on gpt2")
    with pytest.raises(IsotronError, match=r"DoRA(.|\n)*model\.restore_from_path=theirs"):
        bare_model("gpt_sft", "model.peft.restore_from_path=theirs")
    bare_model("gpt_sft", "model.restore_from_path=theirs", "model.peft.peft_scheme=lora").save_to("ours")
    main(["export", "ours", "merged"])
    reference.assert_close(logits(reference.load("merged"), size), expected)


def test_dora_without_its_magnitudes_is_refused(bases):
    save_theirs(bases, "dora")
    path = Path("theirs/adapter_model.safetensors")
    save_file({key: each.clone() for key, each in load_file(path).items() if "v_proj.lora_mag" not in key}, path)
    with pytest.raises(IsotronError, match=r"lacks .*v_proj\.lora_magnitude_vector"):
        bare_model("gpt_sft", "model.restore_from_path=theirs")
