"""An export's model card is valid, says what is true, gives nothing private away, and has a program that runs."""

import shutil
from pathlib import Path

import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from isotron.commands.main import main
from isotron.configs.overrides import spelled
from isotron.models import MegatronGPTModel
from tests.support.hub import as_the_only_hub
from tests.support.reference import save_tiny_model
from tests.support.runs import bare_model, logged, train, write_jsonl

ODD = "<script>|`` `x` \"'\\ [a](b) # *c*\n---\nlicense: mit\n```"
PRIVATE = "a private sample"


def export(source, name, *options):
    """Export a model, run its card's program, and return the card with that program's variables."""
    main(["export", str(source), name, *options])
    card = ModelCard.load(Path(name, "README.md"))
    assert not [each for each in (str(Path.cwd().parents[1]), PRIVATE) if each in str(card)]
    assert card.data.license is None
    (program,) = (token.content for token in parsed(card) if token.info == "python")
    exec(program, variables := {})
    return card, variables


def parsed(card):
    blocks = MarkdownIt().enable("table").parse(card.text)
    return [token for block in blocks for token in (block, *(block.children or ()))]


def test_a_fine_tuned_model_keeps_its_story_when_it_leaves_its_run(monkeypatch, tmp_path):
    llama = save_tiny_model("llama", tmp_path / "llama", max_position_embeddings=256)
    rows = [{"instruction": f"{PRIVATE} {number}", "output": "ok" * number} for number in range(1, 5)]
    write_jsonl("rows.jsonl", rows)
    files = [f"model.data.{split}_ds.file_names={tmp_path}/rows.jsonl" for split in ("train", "validation")]
    job = ["model.restore_from_path=hf://org/base", "model.peft.peft_scheme=lora", "model.optim.lr=0.02", *files]
    job += [
        "trainer.max_steps=2",
        "trainer.val_check_interval=1",
        "exp_manager.checkpoint_callback_params.save_last_k=2",
    ]
    base = {path.name: path.read_bytes() for path in Path(llama).iterdir()}
    with as_the_only_hub({"org/base": {"main": base}}, monkeypatch, tmp_path):
        train("gpt_sft", "run", *job)
        losses = {step: f"| val_loss | {loss:.4g} |" for step, loss in logged("run", "val_loss").items()}
        assert losses[1] != losses[2]
        earlier, _ = export("run/checkpoints/step-00000001", "earlier")
        shutil.move("run/model", "moved")
        shutil.rmtree("run")
        merged, variables = export("moved", "merged")
        adapters, _ = export("moved", "adapters", "--format", "peft")
        MegatronGPTModel.restore_from("moved").save_to("moved")
    assert losses[1] in earlier.text
    for card, library, relation in ((merged, "transformers", "finetune"), (adapters, "peft", "adapter")):
        assert (card.data.base_model, card.data.base_model_relation) == ("org/base", relation)
        assert (card.data.library_name, card.data.pipeline_tag) == (library, "text-generation")
        assert losses[2] in card.text
        assert "| peak learning rate | 0.02 |" in card.text
    assert variables["prompt"].endswith("### Instruction:\nYour instruction\n\n### Response:\n")
    assert not Path("moved/training_summary.json").exists()  # It might not describe the weights that replaced those.


def test_no_local_file_or_folder_is_named(tmp_path):
    base = save_tiny_model("llama", tmp_path / "unreleased-base")
    for name in ("unreleased-a", "unreleased-b"):
        write_jsonl(f"{name}.jsonl", [{"input": "a", "output": name[-1]}])
    files = [f"model.data.{split}_ds.file_names=unreleased-*.jsonl" for split in ("train", "validation")]
    train("gpt_sft", "run", f"model.restore_from_path={base}", "trainer.max_steps=1", *files)
    assert [name for name in Path("run/metrics.jsonl").read_text().split() if "val_loss_unreleased-a" in name]
    main(["generate", "run", "a", "--max-length=1"])
    for source in ("run/model", "run/checkpoints/step-00000001", base):
        card, _ = export(source, "out")
        assert "unreleased" not in str(card)
        assert ("| val_loss |" in card.text) == (source != base)
        shutil.rmtree("out")
    assert "unreleased" not in Path("run/model/training_summary.json").read_text()


def test_an_export_appears_only_with_its_card(llama, monkeypatch):
    monkeypatch.setattr("isotron.commands.model_card.usage_of", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main(["export", str(llama), "out"])
    assert not list(Path().glob("*out*"))


def test_labels_and_names_stay_text():
    rows = [{"a": PRIVATE, "b": "c", "text_pair": str(n), "label": [ODD, "plain"][n % 2]} for n in range(4)]
    write_jsonl("rows.jsonl", rows)
    columns = ["model.data.text_key=[a,b]", "model.data.text_pair_key=text_pair"]
    train("bert_classify", "run", "model.data.train_ds.file_names=rows.jsonl", "trainer.max_steps=1", *columns)
    name = "<b>*it's*[a](b)"
    card, variables = export("run", name)
    assert "joined the columns `a`, `b` into one text, with a line break" in card.text
    assert set(card.data.to_dict()) == {"library_name", "pipeline_tag", "tags"}
    tokens = parsed(card)
    assert not [token for token in tokens if token.type.startswith(("html", "link", "em_", "hr"))]
    assert tokens[1].children[0].content == name
    assert ODD.replace("\n", "\\n") in [token.content for token in tokens if token.type == "code_inline"]
    assert "Each input is a pair of texts." in card.text
    assert variables["scores"].sum().item() == pytest.approx(1)


def test_a_template_stays_text():
    template = ODD.replace("\\", "") + "{input} {output}"
    bare_model("gpt_sft", f"model.data.train_ds.prompt_template={spelled(template)}").save_to("saved")
    card, variables = export("saved", "out")
    assert variables["prompt"] == template.replace("{input} {output}", "Your input")
    assert f"{template}\n" in [token.content for token in parsed(card) if token.type == "fence"]


@pytest.mark.parametrize(
    ("recipe", "pipeline_tag"),
    [
        ("gpt_reward", "text-classification"),
        ("t5_sft", "text-generation"),
        ("bert_pretrain", "fill-mask"),
        ("bert_tag", "token-classification"),
        ("bert_embed", "sentence-similarity"),
        ("neva_sft", "image-text-to-text"),
    ],
)
def test_the_program_of_each_kind_of_model_runs(recipe, pipeline_tag, capsys):
    bare_model(recipe).save_to("saved")
    card, _ = export("saved", "out")
    assert card.data.pipeline_tag == pipeline_tag
    assert capsys.readouterr().out.partition("Wrote out\n")[2]
