"""What people mistype gets a few lines with the fix, or simply works. Hydra's own words never show."""

import re
import shlex
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

import pytest

import isotron
from isotron.commands.hydra_app import run_app
from isotron.commands.hydra_arguments import read_arguments
from isotron.configs.job import parse_job
from isotron.configs.section import flatten
from isotron.errors import IsotronError

RAW = re.compile(
    r"hydra\.cc|full_key|object_type|LexerNoViable|mismatched input|Could not (override|append|delete|load|find)"
    r"|Error merging|search path|Interpolation key|mandatory|struct|DictConfig|ListConfig|usage:|Exception|Error\b"
)
TEMPLATE = "model.data.train_ds.prompt_template"
FILES = "model.data.train_ds.file_names"
FOLDER = "exp_manager.explicit_log_dir"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("isotron.commands.hydra_app.require_files", lambda *_: None)


def jobs_of(line):
    jobs = []
    run_app("check-data", shlex.split(line), jobs.append)
    return jobs


def error_of(action):
    with (
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()) as printed,
        pytest.raises((IsotronError, SystemExit)) as raised,
    ):
        action()
    message = str(raised.value).removeprefix("Error: ")
    assert not printed.getvalue()
    assert not RAW.search(message), message
    assert message.count("\n") < 5, message
    return message


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", "Name a recipe with --config-name"),
        ("--config-name", "--config-name needs a value"),
        ("--config-name trainer.max_steps=1", "--config-name needs a value"),
        ("gpt_stf", "no recipe 'gpt_stf'. Did you mean gpt_sft"),
        ("-cn gpt_stf --help", "Did you mean gpt_sft"),
        ("--confg-name gpt_sft", "Did you mean --config-name"),
        ("gpt_sft --lr 1e-4", "without dashes: model.optim.lr=1e-4"),
        ("gpt_sft --trainer.max-steps=3", "without dashes: trainer.max_steps=3"),
        ("gpt_sft --shuffle 3", "A setting is written as key=value"),
        ("gpt_sft --epochs 3", "without dashes: trainer.max_epochs=3"),
        ("gpt_sft --model hf://a/b", "without dashes: model.restore_from_path=hf://a/b"),
        ("gpt_sft model.optim.lr:1e-4", "not a colon: model.optim.lr=1e-4"),
        ("gpt_sft model.optim.lr: 1e-4", "not a colon: model.optim.lr=1e-4"),
        ("gpt_sft model.optim.lr 1e-4", "needs = before its value: model.optim.lr=1e-4"),
        ("gpt_sft train.jsonl", "'train.jsonl' is not an override"),
        (f"gpt_sft {FOLDER}=my run", f"'{FOLDER}=my run'"),
        ("gpt_sft model.optim.lr=1e-4,1e-5", "add --multirun"),
        ("gpt_sft 'model.seed=range(1,3)'", "is a sweep. Add --multirun"),
        ("gpt_sft -m 'model.seed=range(1,'", "A sweep is written as"),
        ("gpt_sft -m 'model.seed=interval(1,3)'", "List the values"),
        ("gpt_sft -m hydra.job.name=a,b", "hydra.job.name cannot be swept"),
        ("gpt_sft -m hydra/launcher=slurm", "hydra/launcher has no choice 'slurm'"),
        ("gpt_sft -m hydra.launcher.partition=a", "not among Hydra's settings"),
        ("gpt_sft -m +hydra.launcher.partition=a", "has bad settings"),
        ("gpt_sft -m +hydra/launcher=basic", "leave out its +"),
        ("gpt_sft hydra.mode=fast", "hydra.mode cannot take that value"),
        ("gpt_sft 'hydra.run.dir=${nowhere}'", "refers to ${nowhere}"),
        ("gpt_sft --cfg yaml", "should be one of job, hydra, all"),
        ("gpt_sft --cfg job --multirun", "cannot be combined"),
        ("gpt_sft --cfg job --resolve 'model.seed=${nowhere}'", "refers to ${nowhere}"),
        ("gpt_sft --cfg job --package modle", "Did you mean model"),
        ("gpt_sft --cfg job --package hydra.job", "Use --cfg hydra"),
        ("gpt_sft -m hydra/launchr=basic", "Did you mean hydra/launcher"),
        ("gpt_sft -m 'model.seed=glob(*)'", "List the values of model.seed"),
        ("gpt_sft --resolve", "Add --cfg job"),
        ("gpt_sft --info everything", "should be one of all, config"),
        ("--config-path nowhere --config-name mine", "That does not exist"),
        ("--config-name mine.yml", "Rename mine.yml"),
    ],
)
def test_a_mistyped_command_line_gets_its_fix(line, expected):
    assert expected in error_of(lambda: jobs_of(line))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("lr=1e-4", "lr is not a known key. Did you mean model.optim.lr?"),
        ("model=hf://a/b", "Did you mean model.restore_from_path?"),
        ("data=a.csv", "Did you mean model.data.train_ds.file_names?"),
        ("model.data=a.csv", "Did you mean model.data.train_ds.file_names?"),
        ("batch_size=4", "Did you mean model.global_batch_size?"),
        ("output_dir=x", "Did you mean exp_manager.explicit_log_dir?"),
        ("model.optim.learning_rate=1", "Did you mean model.optim.lr?"),
        ("model.data.label_key=a", "Did you mean model.data.train_ds.label_key?"),
        ("+max_steps=3", "Did you mean trainer.max_steps?"),
        ("config_name=gpt_sft", "Name the recipe with --config-name"),
        ("model.optim.lr", "Write key=value"),
        ("model..lr=1", "'model..lr' is not a key"),
        ("model@x=1", "config group that does not exist"),
        ("+trainer=3", "trainer is already set"),
        ("~model.nothing", "has nothing to remove"),
        ("~model.seed=5", "write ~model.seed with no value"),
        ("model.optim=adam", "should be a group of keys"),
        ("model.optim=[1]", "model.optim cannot take that value"),
        ("model.optim.betas.first=1", "Items have numbers"),
        ("model.optim.betas[2]=1", "past the end of its list"),
        (f"{FILES}=[a.jsonl", "Close its brackets"),
        (f"{TEMPLATE}=[INST] {{input}} [/INST] {{output}}", "If the whole value is text, quote it"),
        (f"{TEMPLATE}='{{input}} {{output}}", "quotes do not pair up"),
        ("model.seed=???", "Set it, as in model.seed=VALUE"),
        ("model.seed=${model.sead}", "refers to ${model.sead}"),
        ("model.seed=${model.seed}", "leads back to itself"),
        ("model.seed=${model}", "leads back to itself"),
        ("model.seed=${recipe.x}", "recipe is not a group"),
        ("model.seed=${model.seed", "is incomplete"),
        ("model.seed=${env:SEED}", "there is no ${env:...}"),
        ("model.seed=${oc.env:ISOTRON_UNSET}", "ISOTRON_UNSET"),
    ],
)
def test_a_mistyped_override_gets_its_fix(override, expected):
    assert expected in error_of(lambda: parse_job(isotron.load_recipe("gpt_sft", [override])))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"a:\n\tb: 1", "not valid YAML at line 2"),
        (b"a: 1\na: 2", "not valid YAML at line 2"),
        ("a: 1".encode("utf-16"), "Save it in that encoding"),
        (b"- a", "should hold keys and values"),
        (b"3", "should hold keys and values"),
        (b"a: ${b", "a has no value: its ${...} is incomplete"),
        (b"recipe: gpt_sft\na: ???\nA: ${a}", "leaves it as ???"),
        (b"defaults: [gpt_sft, _self_]\nhydra: {folder: a}", "hydra.folder is not among"),
        (b"defaults: [gpt_sft, _self_]\nmodel: {4: 2}", "model.4 is not a known key"),
        (b"null: 1", "a key that is not a name"),
        (b"defaults: gpt_sft", "defaults: [gpt_sft, _self_]"),
        (b"defaults: [gpt_sft, _self_, _self_]", "defaults: [gpt_sft, _self_]"),
        (b"defaults: [gpt_stf, _self_]", "Did you mean gpt_sft"),
        (b"defaults: [{recipe: gpt_sft}]", "defaults: [gpt_sft, _self_]"),
        (b"defaults: [{parts: '???'}]", "leave parts open"),
        (b"defaults: [gpt_sft, _self_]\nmodel: [1]", "a list where its defaults have a group"),
    ],
)
def test_a_bad_file_gets_its_fix(content, expected, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    assert expected in error_of(lambda: jobs_of("--config-path . --config-name mine"))
    assert expected in error_of(lambda: parse_job(isotron.load_recipe("mine.yaml")))


def test_what_has_only_one_meaning_works():
    typed = {
        f"{FOLDER}=~/my runs/données (2)/lr=1": "~/my runs/données (2)/lr=1",
        f"{TEMPLATE}={{input}}\\nWell, it's \"{{output}}": "{input}\\nWell, it's \"{output}",
        f'{FILES}=[~/票.csv, "a,b.csv", year=2024/c (1).csv,]': ["~/票.csv", "a,b.csv", "year=2024/c (1).csv"],
        "model.optim.betas[1]=0.5": None,
        'model.optim.sched={"warmup_steps": 7}': None,
    }
    split = "model.seed = 5 trainer.max_steps= 9 model.data.test_ds.file_names=[a.csv, b.csv]"
    (job,) = jobs_of(f"--config_name gpt_sft {shlex.join(typed)} {split} +split=test")
    values = flatten(job.values)
    for override, expected in typed.items():
        assert expected is None or values[override.partition("=")[0]] == expected
    assert (job.model.optim.betas[1], job.model.optim.sched.warmup_steps) == (0.5, 7)
    assert (job.model.seed, job.trainer.max_steps, job.split) == (5, 9, "test")
    assert values["model.data.test_ds.file_names"] == ["a.csv", "b.csv"]


def test_a_file_is_named_by_its_path_and_a_sweep_may_have_any_letters(tmp_path):
    (tmp_path / "my conf").mkdir()
    (tmp_path / "my conf" / "mine.yaml").write_text("defaults: [gpt_pretrain, _self_]")
    jobs = jobs_of("'my conf/mine.yaml' -m exp_manager.name=é,ü model.data.splits_string=8,1,1")
    assert [(job.exp_manager.name, job.model.data.splits_string) for job in jobs] == [("é", "8,1,1"), ("ü", "8,1,1")]


@pytest.mark.parametrize("text", ["query: ", "Résumé: ", "Dear reader,", "Réponse :\n", "é,,ü", "{input}, {output}"])
def test_quoted_text_loses_no_character(text):
    assert isotron.load_recipe("gpt_sft", [f"exp_manager.name={text}"]).exp_manager.name == text


@pytest.mark.parametrize("following", ["-cn=gpt_sft", "gpt_sft", "hydra/launcher@hydra.launcher=basic"])
@pytest.mark.parametrize("override", ["name=", "name=query:"])
def test_a_value_does_not_take_the_next_argument(override, following):
    assert read_arguments([override, following]).overrides[0] == override


@pytest.mark.parametrize(
    ("line", "printed"), [("model.seed=2", ""), ("-m model.seed=1,2", "This job of the sweep failed: model.seed=2\n")]
)
def test_a_bug_in_the_job_is_not_blamed_on_the_config(line, printed, capsys):
    with pytest.raises(ZeroDivisionError):
        run_app("check-data", ["gpt_sft", *line.split()], lambda job: 1 / (job.model.seed - 2))
    assert capsys.readouterr().err == printed


@pytest.mark.parametrize("line", ["{key}:{secret}", "{key}: {secret}", "--{key} {secret}", "{key} = {secret} more"])
def test_a_mistyped_secret_is_not_printed(line):
    secret = f"made-up-{len(line)}-value"
    line = line.format(key="exp_manager.wandb_logger_kwargs.api_key", secret=secret)
    assert secret not in error_of(lambda: jobs_of(f"gpt_sft {line}"))
