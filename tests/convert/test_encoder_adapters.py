"""An encoder's LoRA adapters: merged, and to and from peft."""

import peft
import pytest
import torch
import transformers

from isotron.commands.main import main
from isotron.errors import IsotronError
from isotron.models import MegatronBertModel
from tests.convert.encoders import LABELS, PREFIXES, edit_json, save_encoder
from tests.convert.test_encoders import architecture_of, assert_same_outputs
from tests.convert.test_export import load_whole
from tests.support.runs import bare_model


def shake(parameters):
    """B starts at zero, which would hide the adapters."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in parameters:
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))


@pytest.mark.parametrize(
    ("model_type", "ending", "recipe", "auto_class"),
    [
        ("bert", "ForMaskedLM", "bert_classify", peft.AutoPeftModelForSequenceClassification),
        ("roberta", "ForMaskedLM", "bert_classify", peft.AutoPeftModelForSequenceClassification),
        ("bert", "ForPreTraining", "bert_tag", peft.AutoPeftModelForTokenClassification),
        ("bert", "Model", "bert_embed", peft.AutoPeftModelForFeatureExtraction),
    ],
)
def test_adapters_are_exported_merged_or_for_peft(model_type, ending, recipe, auto_class):
    save_encoder(model_type, ending)
    lora = ["model.peft.peft_scheme=lora", "model.peft.lora_tuning.target_modules=[all]"]
    model = bare_model(recipe, "model.restore_from_path=model", *lora, "model.peft.lora_tuning.adapter_dim=4").eval()
    shake(model._runtime.engine.chunks.parameters())
    model.save_to("saved")

    main(["export", "saved", "merged"])
    assert_same_outputs(model, load_whole("merged").double())
    main(["export", "saved", "adapter", "--format", "peft"])
    theirs = auto_class.from_pretrained("adapter").double()
    assert_same_outputs(model, theirs)
    if labels := architecture_of("saved").head.labels:
        assert theirs.config.id2label == dict(enumerate(labels))
    assert architecture_of("adapter") == architecture_of("saved")
    assert_same_outputs(MegatronBertModel.restore_from("adapter"), theirs)


def save_adapters(model_type, base_ending, ending, task_type):
    save_encoder(model_type, base_ending)
    model = getattr(transformers, PREFIXES[model_type] + ending).from_pretrained("model")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type=task_type, r=2))
    shake(model.parameters())
    model.save_pretrained("adapter")
    return model.double().eval()


@pytest.mark.parametrize(
    ("model_type", "base_ending", "ending", "task_type"),
    [
        ("bert", "ForPreTraining", "ForSequenceClassification", "SEQ_CLS"),
        ("roberta", "ForMaskedLM", "ForSequenceClassification", "SEQ_CLS"),
        ("bert", "Model", "ForTokenClassification", "TOKEN_CLS"),
    ],
)
def test_pefts_adapters_bring_their_head(model_type, base_ending, ending, task_type):
    theirs = save_adapters(model_type, base_ending, ending, task_type)
    assert_same_outputs(MegatronBertModel.restore_from("adapter"), theirs)
    assert architecture_of("adapter").head.labels == ("LABEL_0", "LABEL_1", "LABEL_2")
    theirs.config.save_pretrained("adapter")
    assert architecture_of("adapter").head.labels == LABELS


def test_adapters_whose_head_cannot_be_had_are_refused():
    save_adapters("bert", "ForMaskedLM", "ForSequenceClassification", "SEQ_CLS")
    with pytest.raises(IsotronError, match=r"lacks bert\.pooler\.dense\.weight"):
        architecture_of("adapter")
    for task_type, message in [("QUESTION_ANS", "task_type 'QUESTION_ANS'"), (None, "should be SEQ_CLS or TOKEN_CLS")]:
        edit_json("adapter/adapter_config.json", task_type=task_type)
        with pytest.raises(IsotronError, match=message):
            architecture_of("adapter")
