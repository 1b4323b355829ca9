import json

import pytest
import torch
from PIL import Image

from isotron import IsotronError
from isotron.commands.main import main
from isotron.generation.sampling import Generation
from isotron.models import MegatronBertModel, MegatronGPTModel, MegatronNevaModel, MegatronT5Model
from tests.support import reference
from tests.support.runs import UNEVEN_ROWS, bare_model
from tests.support.tasks import EOS, TASKS

PROMPTS = ["A", "A much longer prompt than the first", "Söme more"]
TWENTY = {"max_length": 20}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    return {name: task(tmp_path_factory.mktemp(name)) for name, task in TASKS.items()}


@pytest.fixture(scope="module")
def gpt(llama):
    return MegatronGPTModel.restore_from(llama)


def greedy(model, **inputs):
    """transformers', without a cache."""
    options = {"max_new_tokens": 20, "do_sample": False, "use_cache": False, "eos_token_id": EOS}
    return model.generate(**{name: value for name, value in inputs.items() if value is not None}, **options)[0].tolist()


@pytest.mark.parametrize(
    ("name", "penalty"), [("gpt2", 1.5), ("llama", 1), ("mistral-window", 1.5), ("qwen2-yarn", 1.5), ("qwen3", 1)]
)
def test_greedy_output_equals_transformers(tmp_path, name, penalty):
    folder = reference.save_tiny_model(name, tmp_path / name)
    ours, theirs = MegatronGPTModel.restore_from(folder), reference.load(folder)
    prompts = [torch.tensor([ours.tokenizer.text_to_ids(prompt)]) for prompt in PROMPTS]
    expected = [greedy(theirs, input_ids=ids, repetition_penalty=float(penalty)) for ids in prompts]
    assert ours.generate(PROMPTS, TWENTY, {"repetition_penalty": penalty})["token_ids"] == expected
    assert ours.generate(PROMPTS[1:2], TWENTY, {"repetition_penalty": penalty})["token_ids"] == expected[1:2]


def test_cached_decoding_equals_uncached(gpt):
    result = gpt.generate(PROMPTS, TWENTY, {"all_probs": True})
    for ids, own, full in zip(result["token_ids"], result["logprob"], result["full_logprob"], strict=True):
        log_probs = gpt(torch.tensor([ids]))[0, :-1].log_softmax(1)
        assert log_probs.argmax(1).tolist()[-20:] == ids[-20:]
        reference.assert_close(full, log_probs)
        reference.assert_close(torch.tensor(own), log_probs[range(len(ids) - 1), ids[1:]])


@pytest.mark.parametrize("name", ["t5", "flan-t5"])
def test_t5_equals_transformers(tasks, name):
    ours, theirs = MegatronT5Model.restore_from(tasks[name].source), tasks[name].load()
    sources = [torch.tensor([[*ours.tokenizer.text_to_ids(prompt), EOS]]) for prompt in PROMPTS]
    expected = [greedy(theirs, input_ids=ids, repetition_penalty=3.0)[1:] for ids in sources]
    assert ours.generate(PROMPTS, TWENTY, {"repetition_penalty": 3})["token_ids"] == expected


def test_neva_equals_transformers(tasks):
    task, chats = (
        tasks["neva"],
        [(["0.png"], "<image>\nWhat?"), ([], "Nothing."), (["2.png", "1.png"], "<image> <image>")],
    )
    prompts = [{"prompt": text, "image": [task.folder / name for name in names]} for names, text in chats]
    prompts[0] = {"prompt": "What?", "image": Image.open(task.folder / "0.png")}
    results = MegatronNevaModel.restore_from(task.source).generate(prompts, {"inference": {"tokens_to_generate": 20}})
    for (names, text), result in zip(chats, results, strict=True):
        inputs, _ = task.inputs(names, [f"{text} ASSISTANT:"])
        assert result["token_ids"][0][-20:] == greedy(task.load(), **inputs)[-20:]
        assert result["clean_text"].strip().endswith(result["clean_response"])


def test_an_answer_ends_at_a_stop_string_and_the_others_go_on(gpt):
    free = gpt.generate(PROMPTS, TWENTY, {"seed": 1, "use_greedy": False})
    stop = next(character for character in free["completions"][1][2:] if character.isascii())
    cut = gpt.generate(PROMPTS, TWENTY, {"seed": 1, "use_greedy": False, "end_strings": [stop]})
    assert cut["sentences"] == [p + text.split(stop)[0] for p, text in zip(PROMPTS, free["completions"], strict=True)]
    assert len(cut["token_ids"][1]) < len(free["token_ids"][1])


def test_eos_ends_an_answer_but_not_before_min_length(llama):
    model = MegatronGPTModel.restore_from(llama)
    model.tokenizer.eos_id = model.generate(["A"], {"max_length": 1})["token_ids"][0][-1]
    result = model.generate(["A"], TWENTY)
    assert (result["sentences"], len(result["token_ids"][0])) == (["A"], 2)
    assert len(model.generate(["A"], {"min_length": 5})["token_ids"][0]) > 6


def scripted(monkeypatch, ids):
    tokens = iter(ids)
    monkeypatch.setattr(Generation, "_choose", lambda *_: torch.tensor([next(tokens)]))


def test_by_default_an_answer_goes_on_until_it_ends_loops_or_fills_the_positions(monkeypatch):
    model = bare_model("gpt_sft", "model.num_layers=1", "model.max_position_embeddings=600").eval()
    counting = model.tokenizer.text_to_ids(" ".join(map(str, range(300))))

    def answer(ids, prompt="A", **settings):
        scripted(monkeypatch, ids)
        result = model.generate([prompt], settings)
        return len(result["completions"][0]), result["finish_reasons"][0]

    assert answer([*counting[:90], EOS]) == (90, "stop")
    assert answer([*counting[:9], EOS], max_length=10) == (9, "stop")
    assert answer(counting, max_length=10) == (10, "length")
    assert answer(counting, "A" * 560) == (40, "length")
    assert answer(counting[:7] * 99) == (544, "repetition")
    assert answer(counting[:7] * 99, max_length=550) == (550, "length")
    with pytest.raises(IsotronError, match="Prompt 0 has 600 tokens, but the model has 600 positions"):
        model.generate(["A" * 600])


def test_sampling_follows_the_distribution_and_the_seed_but_not_the_batch(gpt):
    settings = {"temperature": 0.5, "top_k": 3, "seed": 0}
    drawn = [
        ids[-1] for ids in gpt.generate(["A"] * 600, {"max_length": 1}, settings | {"batch_size": 600})["token_ids"]
    ]
    best = gpt(torch.tensor([gpt.tokenizer.text_to_ids("A")]))[0, -1].topk(3)
    assert set(drawn) == set(best.indices.tolist())
    assert [drawn.count(i) / 600 for i in best.indices] == pytest.approx(
        (2 * best.values).softmax(0).tolist(), abs=0.06
    )
    assert gpt.generate(PROMPTS, TWENTY, settings) == gpt.generate(PROMPTS, TWENTY, settings | {"batch_size": 1})
    assert gpt.generate(PROMPTS, TWENTY, {"use_greedy": False}) != gpt.generate(PROMPTS, TWENTY, {"use_greedy": False})
    assert gpt.generate(PROMPTS, TWENTY, {"top_p": 1e-6}) == gpt.generate(PROMPTS, TWENTY)


def test_tokens_and_lengths_serve_as_prompts(gpt):
    tokens = torch.tensor([gpt.tokenizer.text_to_ids(text) for text in ("abc", "dxx")])
    assert gpt.generate((tokens, torch.tensor([3, 1])), TWENTY) == gpt.generate(["abc", "d"], TWENTY)


@pytest.mark.parametrize("layout", ["model.data.train_ds.add_bos=true", "model.data.chat=true"])
def test_a_saved_model_is_prompted_as_it_was_trained(llama, layout):
    model, question = (
        bare_model("gpt_sft", f"model.restore_from_path={llama}", layout),
        {"role": "user", "content": "Hi"},
    )
    is_chat = "chat" in layout
    record = (
        {"messages": [question, {"role": "assistant", "content": "Yes"}]}
        if is_chat
        else {"input": "Hi", "output": "Yes"}
    )
    (sample,) = model._spec.samples_to_score([record], None)
    model.save_to("saved")
    (ids,) = MegatronGPTModel.restore_from("saved").generate([[question] if is_chat else "Hi"], {"max_length": 0})[
        "token_ids"
    ]
    assert ids == sample.tokens[: (sample.labels["lm"] < 0).sum() + 1].tolist()
    assert ids.count(256) == (not is_chat)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["A"], "Give a list of prompts"),
        ([[""]], "Prompt 0 is empty"),
        ([["A"], {"max_lenght": 3}], "Did you mean max_length"),
        ([["A"], None, {"use_greedy": True, "top_k": 3}], "no effect with use_greedy"),
        ([["A"], None, {"temperature": 0}], "temperature is 0"),
        ([[[{"role": "user", "content": "Hi"}]]], "no chat template"),
    ],
)
def test_bad_requests_are_explained(gpt, arguments, message):
    with pytest.raises(IsotronError, match=message):
        gpt.generate(*arguments)


def test_bert_fills_masks_and_embeds_as_transformers(tasks):
    ours, theirs, texts = (
        MegatronBertModel.restore_from(tasks["bert"].source),
        tasks["bert"].load(),
        ["a [MASK] b [MASK]", "[MASK]"],
    )
    for text, masks, mean, first in zip(
        texts, ours.fill_mask(texts, 2), ours.embed(texts), ours.embed(texts, "cls"), strict=True
    ):
        ids = torch.tensor([ours.tokenizer.text_to_ids(f"[CLS]{text}[SEP]")])
        output = theirs(ids, output_hidden_states=True)
        best = output.prediction_logits[ids == 260].softmax(1).topk(2)
        assert [[guess["token_id"] for guess in mask] for mask in masks] == best.indices.tolist()
        assert masks[0][0]["probability"] == pytest.approx(best.values[0, 0].item(), rel=1e-5)
        reference.assert_close(mean, output.hidden_states[-1][0].mean(0))
        reference.assert_close(first, output.hidden_states[-1][0, 0])
    records = [{"text": "Some words to hide"}, {"text": "And more"}]
    assert ours.score(records)[::-1] == pytest.approx(ours.score(records[::-1]))
    assert min(ours.score(records)) > 0


def test_score_gives_each_records_own_loss(gpt, llama, tasks):
    losses = reference.answer_losses(reference.load(llama), llama, UNEVEN_ROWS, eos=True)
    assert gpt.score(UNEVEN_ROWS) == pytest.approx([each.mean().item() for each in losses], rel=1e-5)
    renamed = [{"q": row["input"], "a": row["output"]} for row in UNEVEN_ROWS]
    assert gpt.score(renamed, prompt_template="{q} {a}") == gpt.score(UNEVEN_ROWS)
    with pytest.raises(IsotronError, match=r"records\[0\]: no field 'input'"):
        gpt.score(renamed)
    for task, records in (
        (tasks["t5"], UNEVEN_ROWS),
        (tasks["neva"], json.loads((tasks["neva"].folder / "chats.json").read_text())),
    ):
        model = bare_model(
            task.recipe, *task.overrides, *[f"model.data.image_folder={task.folder}"] * (task is tasks["neva"])
        )
        expected = [each.mean().nan_to_num().item() for each in task.losses(task.load(), "validation")[0]]
        assert model.score(records) == pytest.approx(expected, rel=1e-5)


def test_validate_lists_the_worst_samples_first(tasks):
    task = tasks["gpt"]
    main(
        [
            "validate",
            "-cn",
            "gpt_sft",
            *task.overrides,
            "trainer.precision=32",
            "write_sample_losses=true",
            "exp_manager.explicit_log_dir=run",
        ]
    )
    with open("run/sample_losses.jsonl") as file:  # noqa: PTH123
        rows = list(map(json.loads, file))
    losses = [each.mean().nan_to_num().item() for each in task.losses(task.load(), "validation")[0]]
    assert [row["loss"] for row in rows] == pytest.approx(sorted(losses, reverse=True), rel=1e-5)
    assert [row["loss"] for row in rows] == pytest.approx([losses[row["line"] - 1] for row in rows], rel=1e-5)
    assert {row["file"] for row in rows} == {str(task.folder / "rows.jsonl")}


def test_the_generate_command(gpt, llama, capsys):
    main(["generate", str(llama), "--max-length", "5", *PROMPTS, "--json"])
    printed = [json.loads(line)["completion"] for line in capsys.readouterr().out.split("\n")[:-1]]
    assert printed == gpt.generate(PROMPTS, {"max_length": 5})["completions"]
