"""Reward models give the rewards that transformers gives: imported, trained further, saved and exported."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
import yaml
from torch.nn.functional import logsigmoid
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from isotron import IsotronError
from isotron.commands.main import main
from isotron.models import MegatronGPTModel
from tests.support import reference
from tests.support.runs import bare_model, take_steps, validate, write_jsonl
from tests.support.shown import assistant, user

START, END, OPEN, SPARE = range(4)
TURN = "<|open|>{{ message.role }}\n{{ message.content }}<|end|>"
TEMPLATES = {
    "line break": "{% for message in messages %}" + TURN + "\n{% endfor %}",
    "no tail": "{{ bos_token }}{% for message in messages %}" + TURN + "{% endfor %}",
    "no marker": "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}",
}
GENERATION_PROMPT = "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
CHATS = [
    [user("Add 1 and 2."), assistant("3")],
    [user("Hi"), assistant("Hello"), user("And then?"), assistant("No idea at all.")],
    [user("Hush."), assistant("")],
]
# The tokenizer merges the space at the first prompt's end into the answer's first token.
TEXTS = [{"prompt": "Say: ", "completion": "a"}, {"prompt": "Why?", "completion": " It is so."}]
RECORDS = [*({"messages": chat} for chat in CHATS), *TEXTS]
PAIRS = [{"prompt": chat[:-1], "chosen": chat[-1:], "rejected": [assistant("Never.")]} for chat in CHATS]


def save_model(folder, model_class, pad_token_id, template="line break", model_type="llama", only_eos=False):
    """Its tokenizer adds a BOS to texts, which only one of the templates writes."""
    special = ["<|start|>", "<|end|>", "<|open|>", "<|spare|>"]
    pieces = [*special, *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "Ġa"]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: i for i, piece in enumerate(pieces)}, [("Ġ", "a")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(["<|end|>"] if only_eos else special)
    options = {} if only_eos else {"bos_token": "<|start|>", "add_bos_token": True, "pad_token": "<|end|>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", padding_side="left", **options
    )
    tokenizer.chat_template = TEMPLATES[template] + GENERATION_PROMPT
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "max_position_embeddings": 128}
    sizes |= {"intermediate_size": 16} if model_type == "llama" else {}
    config = transformers.AutoConfig.for_model(
        model_type, **sizes, vocab_size=len(pieces), num_labels=1, pad_token_id=pad_token_id, eos_token_id=END
    )
    reference.randomised(model_class.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def tokens_of(tokenizer, record):
    """What a user of transformers gives the model. As in TRL, a plain text ends with EOS."""
    if "messages" in record:
        return tokenizer.apply_chat_template(record["messages"], return_dict=True)["input_ids"]
    return tokenizer(record["prompt"] + record["completion"] + tokenizer.eos_token)["input_ids"]


def in_transformers(folder, batched=False, model=None):
    model = model or reference.load(folder, AutoModelForSequenceClassification)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    rows = [tokens_of(tokenizer, record) for record in RECORDS]
    if batched:
        return model(**tokenizer.pad({"input_ids": rows}, return_tensors="pt")).logits[:, 0].tolist()
    return [model(torch.tensor([row])).logits.item() for row in rows]


def rewards_of(folder):
    return MegatronGPTModel.restore_from(folder).reward(RECORDS)


def close_to(values):
    return pytest.approx(values, abs=1e-5)


def new_reward_model(*overrides):
    """From the model in `base`, with weights large enough to tell any two positions apart."""
    model = bare_model("gpt_reward", "model.restore_from_path=base", *overrides).eval()
    for name, weight in model._runtime.engine.chunks.named_parameters():
        if "reward_head" in name or "lora_" in name:
            torch.nn.init.normal_(weight, std=0.3, generator=torch.Generator().manual_seed(0))
    model.save_to("saved")
    return model.reward(RECORDS)


@pytest.mark.parametrize(
    ("template", "pad_token_id"),
    [("line break", SPARE), ("line break", END), ("no tail", END), ("no tail", None), ("no marker", None)],
)
def test_an_imported_model_keeps_transformers_rewards_when_it_is_saved_and_exported(template, pad_token_id):
    save_model("theirs", AutoModelForSequenceClassification, pad_token_id, template)
    expected = close_to(in_transformers("theirs"))
    assert rewards_of("theirs") == expected
    main(["export", "theirs", "saved", "--format", "isotron"])
    assert rewards_of("saved") == expected
    main(["export", "saved", "out"])
    assert (in_transformers("out"), in_transformers("out", batched=True), rewards_of("out")) == (expected,) * 3


@pytest.mark.parametrize(("template", "pad_token_id"), [("line break", SPARE), ("no tail", END)])
def test_an_imported_model_is_validated_and_trained_at_transformers_position(template, pad_token_id):
    save_model("theirs", AutoModelForSequenceClassification, pad_token_id, template)
    model, tokenizer = (
        reference.load("theirs", AutoModelForSequenceClassification),
        AutoTokenizer.from_pretrained("theirs"),
    )

    def reward(chat):
        return model(torch.tensor([tokens_of(tokenizer, {"messages": chat})])).logits[0, 0]

    margins = [reward(pair["prompt"] + pair["chosen"]) - reward(pair["prompt"] + pair["rejected"]) for pair in PAIRS]
    loss = -logsigmoid(torch.stack(margins)).mean()
    loss.backward()
    write_jsonl("pairs.jsonl", PAIRS)
    settings = [f"model.data.{split}_ds.file_names=pairs.jsonl" for split in ("train", "validation")]
    settings += ["model.restore_from_path=theirs", "model.global_batch_size=3", "model.micro_batch_size=2"]
    assert validate("gpt_reward", *settings)["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
    (step,) = take_steps("gpt_reward", *settings)
    reference.assert_close(step.gradient["reward_head.weight"], model.score.weight.grad)
    reference.assert_close(step.gradient["decoder.final_layernorm.weight"], model.model.norm.weight.grad)


@pytest.mark.parametrize("position", ["auto", "end_of_answer"])
@pytest.mark.parametrize(("model_type", "only_eos"), [("llama", False), ("gpt2", True)])
def test_our_own_model_has_the_same_rewards_in_transformers_alone_and_in_batches(model_type, only_eos, position):
    """The base pads with its EOS. A tokenizer that has no other special token needs a new one."""
    save_model("base", AutoModelForCausalLM, END, model_type=model_type, only_eos=only_eos)
    count = len(RECORDS) if position == "auto" else len(CHATS)  # The other tokenizes a prompt on its own.
    expected = close_to(new_reward_model(f"model.reward_position={position}")[:count])
    main(["export", "saved", "out"])
    for rewards in (in_transformers("out"), in_transformers("out", batched=True), rewards_of("out")):
        assert rewards[:count] == expected
    templates = [Path(folder, "chat_template.jinja").read_text() for folder in ("base", "out")]
    assert (templates[0] == templates[1]) == (position == "auto")


def test_a_model_of_the_first_release_keeps_its_rewards_and_so_does_its_export():
    """That release read a chat at its end marker, after a BOS. It stored no position and no label2id."""
    save_model("base", AutoModelForCausalLM, END)
    new_reward_model("model.reward_position=end_of_answer")
    saved = Path("saved/model_config.yaml")
    stored = yaml.safe_load(saved.read_text())
    del stored["architecture"]["reward_position"], stored["architecture"]["reward_pad_token_id"]
    saved.write_text(yaml.safe_dump(stored | {"format_version": 2}))
    main(["export", "saved", "out"])
    shutil.copy("base/chat_template.jinja", "out")
    config = json.loads(Path("out/config.json").read_text())
    del config["label2id"]
    Path("out/config.json").write_text(json.dumps(config))

    model, tokenizer = reference.load("out", AutoModelForSequenceClassification), AutoTokenizer.from_pretrained("base")
    rows = [[START, *tokens_of(tokenizer, record)[:-1]] for record in RECORDS[: len(CHATS)]]
    expected = close_to([model(torch.tensor([row])).logits.item() for row in rows])
    for folder in ("saved", "out"):
        in_recipe = bare_model("gpt_reward", f"model.restore_from_path={folder}").eval().reward(RECORDS)
        assert (rewards_of(folder)[: len(CHATS)], in_recipe[: len(CHATS)]) == (expected, expected)


@pytest.mark.parametrize("pad_token_id", [None, END])
def test_adapters_have_the_same_rewards_in_peft(pad_token_id):
    save_model("base", AutoModelForCausalLM, pad_token_id)
    expected = close_to(new_reward_model("model.peft.peft_scheme=lora"))
    main(["export", "saved", "out", "--format", "peft"])
    padding = {"pad_token_id": AutoTokenizer.from_pretrained("out").pad_token_id} if pad_token_id is None else {}
    model = peft.AutoPeftModelForSequenceClassification.from_pretrained("out", **padding).double()
    assert (in_transformers("out", batched=True, model=model), rewards_of("out")) == (expected, expected)


def test_adapters_that_are_trained_further_keep_their_position():
    save_model("base", AutoModelForCausalLM, END)
    lora = "model.peft.peft_scheme=lora"
    expected = close_to(new_reward_model(lora, "model.reward_position=end_of_answer"))
    further = bare_model("gpt_reward", "model.restore_from_path=base", lora, "model.peft.restore_from_path=saved")
    assert further.eval().reward(RECORDS) == expected


def test_settings_that_could_not_apply_are_refused():
    save_model("base", AutoModelForCausalLM, END)
    with pytest.raises(IsotronError, match="add_bos is true, but a reward model reads a chat just as its template"):
        new_reward_model("model.data.train_ds.add_bos=true")
    with pytest.raises(IsotronError, match=r"reward_position needs model\.reward_head=true"):
        bare_model("gpt_sft", "model.reward_position=end_of_text")
