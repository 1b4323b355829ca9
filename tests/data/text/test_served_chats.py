"""Each answer is trained in the context that it is served in, and a saved model is served as it was trained."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from PIL import Image

from isotron.commands.main import main
from isotron.data.records.messages import read_conversation
from isotron.data.records.record import Record
from isotron.data.text.chat.masks import Chat
from isotron.data.text.piece_tokenizer import PieceTokenizer
from isotron.data.text.special_tokens import SpecialTokens
from isotron.data.text.tokenizer import Tokenizer, byte_tokenizer
from isotron.losses import Objective
from isotron.models import MegatronGPTModel
from isotron.planning.workload import Workload
from tests.support import reference
from tests.support.runs import bare_model, take_steps, train, write_jsonl
from tests.support.shown import TAGS, as_shown, assistant, dataset_of, shown, user

CALLS = "{% for call in m.tool_calls or [] %}<call>{{ call.function.name }}</call>{% endfor %}"
# It keeps the reasoning only of the answers after the last question.
FORGETFUL = (
    "{% set last = namespace(question=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}{% endfor %}"
    "{% for m in messages %}<{{ m.role[0] }}>{% if m.reasoning_content and loop.index > last.question %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}" + CALLS + "{{ eos_token }}{% endfor %}"
    "{{ '<a>' if add_generation_prompt }}"
)
# It keeps no reasoning at all, and its generation prompt opens the reasoning.
NEVER_KEEPS = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content.split('</think>')[-1] }}{{ eos_token }}{% endfor %}"
    "{{ '<a><think>\\n' if add_generation_prompt }}"
)
# An answer ends only where the next turn starts.
UNENDED = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}" + CALLS + "{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}
REPLY = {"role": "tool", "content": "7"}


def thought(content, reasoning, **keys):
    return assistant(content, reasoning_content=reasoning, **keys)


THREE = [user("a"), thought("b", "x"), user("c"), thought("d", "y"), user("e"), thought("f", "z")]
AGENT = [user("a"), thought("", "x", tool_calls=[CALL]), REPLY, thought("b", "y"), user("c"), thought("d", "z")]
CHATS = [
    THREE,
    [user("Say nothing."), thought("No.", "Why?", weight=0)],
    AGENT,
    [user("a"), thought("b", "Another thought"), user("long " * 6), thought("d", "y", weight=0), user("e")],
    [user("One turn?"), assistant("Yes, only the one.")],
    [*THREE[:3], assistant("Plain."), user("More"), thought("A much longer answer.", "Hm, hm.")],
]


def test_each_answer_has_its_own_reasoning_and_none_of_the_earlier_ones(caplog):
    assert shown({"messages": THREE}, template=FORGETFUL).split("|") == [
        "<u>a$<a>«<think>x</think>b$»",
        "<u>a$<a>b$<u>c$<a>«<think>y</think>d$»",
        "<u>a$<a>b$<u>c$<a>d$<u>e$<a>«<think>z</think>f$»",
    ]
    assert not caplog.text


def test_answers_that_keep_their_context_share_a_sequence():
    assert shown({"messages": AGENT}, template=FORGETFUL).split("|") == [
        "<u>a$<a>«<think>x</think><call>f</call>$»<t>7$<a>«<think>y</think>b$»",
        "<u>a$<a><call>f</call>$<t>7$<a>b$<u>c$<a>«<think>z</think>d$»",
    ]
    plain = [user("a"), assistant("b"), user("c"), thought("d", "y")]
    assert shown({"messages": plain}, template=FORGETFUL) == "<u>a$<a>«b$»<u>c$<a>«<think>y</think>d$»"


def test_a_question_after_the_last_answer_does_not_cost_its_reasoning():
    assert shown({"messages": THREE[:3]}, template=FORGETFUL) == "<u>a$<a>«<think>x</think>b$»"


@pytest.mark.parametrize("answer", [thought("b", "x"), assistant("<think>\nx\n</think>\n\nb")])
def test_reasoning_is_trained_where_the_template_drops_even_the_last(answer):
    first, second = shown({"messages": [user("a"), answer, user("c"), answer]}, template=NEVER_KEEPS).split("|")
    assert first == "<u>a$<a><think>\n«x\n</think>\n\nb$»"
    history = answer["content"].split("</think>")[-1]
    assert second == f"<u>a$<a>{history}$<u>c$<a><think>\n«x\n</think>\n\nb$»"


def test_marks_inside_restored_reasoning_are_kept():
    reasoning = [{"type": "text", "text": "no", "train": False}, {"type": "text", "text": "x"}]
    content = [{"type": "text", "text": "b"}, {"type": "text", "text": "off", "train": False}]
    text = shown({"messages": [user("a"), thought(content, reasoning)]}, template=NEVER_KEEPS)
    assert text == "<u>a$<a><think>\nno«x\n</think>\n\nb»off«$»"


def test_a_system_text_that_only_the_generation_prompt_has_is_trained_with():
    template = (
        "{% for m in messages if m.role != 'system' %}<{{ m.role[0] }}>"
        "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}{{ eos_token }}{% endfor %}"
        "{{ '<a>' if add_generation_prompt }}"
    )
    messages = [{"role": "system", "content": "S"}, user("a"), assistant("b"), user("c"), assistant("d")]
    assert shown({"messages": messages}, template=template) == "<u>Sa$<a>«b$»|<u>a$<a>b$<u>Sc$<a>«d$»"


def served_losses(model, messages, template=FORGETFUL):
    """Return the losses of the answers' tokens, each answer by transformers alone, after its generation prompt."""
    render = byte_tokenizer().backend.apply_chat_template
    losses = [torch.zeros(0)]
    for index, turn in enumerate(messages):
        if turn["role"] == "assistant" and turn.get("weight") != 0:
            prompt = render(messages[:index], chat_template=template, add_generation_prompt=True)["input_ids"]
            ids = torch.tensor(render(messages[: index + 1], chat_template=template)["input_ids"])
            assert ids[: len(prompt)].tolist() == prompt
            each = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            losses.append(each[len(prompt) - 1 :])
    return torch.cat(losses)


def job(model, records, template=FORGETFUL):
    Path("chat.jinja").write_text(template)
    return [
        f"model.restore_from_path={model}",
        "model.data.chat_template=chat.jinja",
        f"model.data.train_ds.file_names={write_jsonl('rows.jsonl', records)}",
        f"model.global_batch_size={len(records)}",
    ]


@pytest.mark.parametrize(
    ("reduction", "split"),
    [
        ("per_sample", ["model.micro_batch_size=1", "model.data.share_prefixes=true"]),
        ("per_sample", ["model.micro_batch_size=6"]),
        ("per_sample", ["model.micro_batch_size=null", "model.micro_batch_tokens=90"]),
        ("per_sample", ["model.micro_batch_size=2", "model.data.share_prefixes=false"]),
        ("per_sample", ["model.micro_batch_size=4", "model.data.packed_sequence=false"]),
        ("per_token", ["model.micro_batch_size=3"]),
    ],
)
def test_a_step_equals_transformers_on_one_answer_at_a_time(llama, reduction, split):
    records = [{"messages": each} for each in CHATS]
    (step,) = take_steps("gpt_sft", *job(llama, records), f"model.loss.reduction={reduction}", *split)
    model = reference.load(llama)
    loss = reference.reduce([served_losses(model, each) for each in CHATS], reduction)
    reference.Expected.of(loss, model, llama).check(step)


class Weighted(Objective):
    """Weighs each token by its field, and counts only the first sequence, which is the whole of a chat."""

    fields = ("advantage",)

    def __call__(self, batch):
        return -batch.log_probs * batch.fields["advantage"] * batch.sequence(0).mask


def test_a_field_for_each_token_runs_through_all_answers(llama):
    model = reference.load(llama)
    losses = served_losses(model, THREE)
    advantages = torch.linspace(-1, 2, len(losses))
    records = [{"messages": THREE, "advantage": advantages.tolist()}]
    (step,) = take_steps("gpt_sft", *job(llama, records), f"+model.objective._target_={__name__}.Weighted")
    reference.Expected.of((losses * advantages).mean(), model, llama).check(step)


def test_dpo_sums_each_side_over_its_sequences(llama):
    chosen, rejected = THREE[1:], [thought("q", "w"), user("r"), thought("s", "t")]
    (step,) = take_steps("gpt_dpo", *job(llama, [{"prompt": THREE[:1], "chosen": chosen, "rejected": rejected}]))
    model = reference.load(llama)
    good, bad = (-served_losses(model, [*THREE[:1], *side]).sum() for side in (chosen, rejected))
    margin = good - bad
    loss = -torch.nn.functional.logsigmoid(0.1 * (margin - margin.detach()))
    reference.Expected.of(loss, model, llama).check(step)


def test_kto_judges_the_last_answer_in_its_served_context():
    text = shown({"messages": THREE[:4], "label": True}, recipe="gpt_kto", template=FORGETFUL)
    assert text == "<u>a$<a>b$<u>c$<a>«<think>y</think>d$»"


def test_the_length_limit_is_for_each_sequence_and_no_question_is_cut():
    messages = [*THREE[:4], user("long " * 10), thought("f", "z")]
    dataset = dataset_of([{"messages": messages}], "model.data.train_ds.max_seq_length=36", template=FORGETFUL)
    assert as_shown(dataset) == "<u>a$<a>«<think>x</think>b$»|<u>a$<a>b$<u>c$<a>«<think>y</think>d$»"
    assert list(dataset.scan_report.truncated) == ["rows.jsonl:1"]


def test_answers_far_beyond_the_limit_are_not_laid_out():
    conversation = read_conversation(Record("", {"messages": THREE * 100}))
    tokenizer = byte_tokenizer()
    tokenizer.backend.chat_template = FORGETFUL
    pieces = Chat(tokenizer).pieces(conversation, lambda prompt: len(prompt) > 100)
    assert sum(piece.spans[0][0] <= 100 for piece in pieces) == 4  # A question and its answer take 22 characters.
    assert len(pieces) < 12


def test_supervising_prompts_counts_each_of_them_once():
    text = shown({"messages": THREE[:4]}, "model.data.answer_only_loss=false", template=FORGETFUL)
    assert text == "<u>a$<a>«<think>x</think>b$»|«<u>a$<a>b$<u>c$<a><think>y</think>d$»"


def test_a_long_chat_is_stored_planned_and_run_at_about_its_own_length(llama):
    messages = [user("Begin here. " * 5), *THREE[1:], *THREE[:2]]
    model = bare_model("gpt_sft", *job(llama, [{"messages": messages}]), "model.data.index_mapping_dir=cache")
    loader = model._runtime.data.training
    batch = loader.batch(0)
    distinct = {tuple(ids[: at + 1]) for ids in batch.samples[0].sequences() for at in range(len(ids))}
    assert len(distinct) < batch.num_tokens / 2
    assert model._runtime.engine.split(batch).micro_batches[0].rows.tokens.numel() == len(distinct)
    assert Workload.sampled(loader, model._spec).longest.tokens == len(distinct)
    stored = loader.mixture.datasets[0].table._cell("ids", 0)
    assert sum(map(len, stored)) // 4 == len(distinct) + 4  # Each sequence's last token is only a label.


def test_the_last_sequence_has_the_prompt_for_metrics():
    dataset = dataset_of([{"messages": THREE[:4]}], template=FORGETFUL)
    last = dataset.sample(0, None).last_sequence()
    assert (
        dataset.formatter.tokenizer.ids_to_text(last.tokens) == "<u>a<|eos|><a>b<|eos|><u>c<|eos|><a><think>y</think>d"
    )


def test_each_of_nevas_sequences_has_the_pictures_before_its_answer():
    for name, colour in (("one.png", "red"), ("two.png", "blue")):
        Image.new("RGB", (8, 8), colour).save(name)
    messages = [user("<image>a"), thought("b", "x"), user("<image>c"), thought("d", "y")]
    write_jsonl("rows.jsonl", [{"messages": messages, "images": ["one.png", "two.png"]}])
    model = bare_model("neva_sft", "model.data.data_path=rows.jsonl", "model.data.validation_fraction=0")
    model.tokenizer.backend.chat_template = FORGETFUL
    sample = model._spec.load_split("train").datasets[0].sample(0, None)
    reds = [bool(load()[0].mean() > load()[2].mean()) for load in (*sample.images, *sample.last_sequence().images)]
    assert reds == [True, True, False, True, False]


@pytest.mark.parametrize("scheme", ["first", "always"])
def test_tokens_that_are_taken_from_the_sequence_before_are_the_tokenizers_own(scheme):
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    core.train_from_iterator(["<u> <a> <think> </think> a b c d e f x y z"], tokenizers.trainers.BpeTrainer())
    end = tokenizers.AddedToken("</s>", lstrip=True, rstrip=True, normalized=False, special=True)
    tokenizer = Tokenizer(transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=end))
    tokenizer.backend.chat_template = FORGETFUL.replace("{{ eos_token }}", " {{ eos_token }} ")
    pieces = Chat(tokenizer).pieces(read_conversation(Record("", {"messages": THREE})))
    tokenize = PieceTokenizer(tokenizer, SpecialTokens(tokenizer, True), 1000, "right").tokenize
    together = list(tokenize(pieces))
    assert [piece.ids for piece in together] == [tokenizer.text_to_ids(piece.text) for piece in pieces]
    assert together == [next(tokenize([piece])) for piece in pieces]


def test_the_next_turns_opening_is_trained_as_the_end_of_the_last_answer():
    assert shown({"messages": [user("a"), assistant("b")]}, template=UNENDED) == "<|user|>a<|assistant|>«b<|user|>»"
    calling = {"messages": [user("a"), assistant("", tool_calls=[CALL])]}
    assert shown(calling, template=UNENDED) == "<|user|>a<|assistant|>«<call>f</call><|tool|>»"
    spaced = "{% for m in messages %}{{ '\\n' if not loop.first }}<{{ m.role }}>{{ m.content }}{% endfor %}"
    assert shown({"messages": [user("a"), assistant("b")]}, template=spaced) == "<user>a\n<assistant>«b\n<user>»"


def test_a_model_learns_to_stop_where_no_marker_ends_its_answers():
    Path("chat.jinja").write_text(UNENDED)
    chats = [[user("a"), assistant("Yes")], [user("b"), assistant("", tool_calls=[CALL])]]
    data = f"model.data.train_ds.file_names={write_jsonl('rows.jsonl', [{'messages': each} for each in chats])}"
    settings = ["trainer.max_steps=80", "model.num_layers=1", "model.optim.lr=3e-3", "model.global_batch_size=2"]
    model = train("gpt_sft", "run", data, "model.data.chat_template=chat.jinja", *settings)
    result = model.generate([each[:1] for each in chats], {"max_length": 60})
    assert result["completions"] == ["Yes", "<call>f</call>"]
    assert [model.tokenizer.ids_to_text(ids[-8:]) for ids in result["token_ids"]] == ["<|user|>", "<|tool|>"]


def test_generation_goes_past_a_marker_that_also_closes_the_reasoning():
    tokenizer = byte_tokenizer()
    tokenizer.backend.chat_template = (
        "{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content + '<|part|>' if m.reasoning_content }}"
        "{{ m.content }}<|part|>{{ '<|done|>' if m.role == 'assistant' }}{% endfor %}"
    )
    assert Chat(tokenizer).end_markers() == ("<|part|><|done|>",)


ARGUMENTS = "{{ 'think' if enable_thinking is not false else 'quick' }}{{ notes | tojson if notes }}" + TAGS
NOTES = {"text": 'a "b"\n{{ é }}', "more": [1.5, None, True]}


def prompt_of(model, **keys):
    return model.generate([{"messages": [user("a")], **keys}], {"max_length": 0})["sentences"][0]


def test_template_arguments_are_saved_exported_and_trained_with_again(llama):
    Path("chat.jinja").write_text(ARGUMENTS)
    data = {"chat_template": "chat.jinja", "chat_template_kwargs": {"enable_thinking": False, "notes": NOTES}}
    trained = MegatronGPTModel({"restore_from_path": str(llama), "data": data})
    trained.save_to("saved")
    expected = f"quick{json.dumps(NOTES, ensure_ascii=False)}<user>a<|eos|><assistant>"
    restored = MegatronGPTModel.restore_from("saved")
    assert prompt_of(restored) == expected
    assert prompt_of(restored, enable_thinking=True) == expected.replace("quick", "think")
    chat = [{"messages": [user("a"), assistant("b")]}]
    assert restored.score(chat) == trained.score(chat) != restored.score([chat[0] | {"enable_thinking": True}])

    main(["export", "saved", "exported"])
    render = transformers.AutoTokenizer.from_pretrained("exported").apply_chat_template
    assert render([user("a")], add_generation_prompt=True, tokenize=False) == expected
    assert render([user("a")], tokenize=False, enable_thinking=True).startswith("think")

    further = "model.restore_from_path=saved"
    assert shown(chat[0], further, template=None).startswith("quick{")
    assert shown(chat[0], further, template=ARGUMENTS).startswith("quick{")
    assert shown(chat[0], further, "model.data.chat_template_kwargs={notes:null}", template=None).startswith("quick<")


def test_an_export_starts_a_chat_with_the_bos_that_training_added(llama):
    records = [{"messages": [user("a"), assistant("b")]}]
    model = bare_model("gpt_sft", *job(llama, records, TAGS), "model.data.train_ds.add_bos=true")
    trained = model._runtime.data.training.mixture.datasets[0].table[0].ids[0].tolist()
    assert trained.count(model.tokenizer.bos_id) == 1
    model.save_to("saved")
    main(["export", "saved", "exported"])
    exported = transformers.AutoTokenizer.from_pretrained("exported")
    assert exported.apply_chat_template(records[0]["messages"])["input_ids"] == trained
