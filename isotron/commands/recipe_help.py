"""What `--help` says for the commands that run a recipe."""

from pathlib import Path

from isotron import configs
from isotron.commands.main import COMMANDS
from isotron.configs.job import RECIPES

RECIPE_FOLDER = Path(configs.__file__).parent

COMMON_KEYS = {
    "model.restore_from_path": "a folder or hf://org/name; by default a tiny random model",
    "model.data.train_ds.file_names": "record files, as [a.jsonl,b.csv]",
    "model.data.validation_ds.file_names": "the same, for validation",
    "model.data.train_ds.max_seq_length": "the most tokens of a record",
    "model.data.data_prefix": "a corpus, for the *_pretrain recipes of GPT, BERT and T5",
    "model.global_batch_size": "samples in a step",
    "model.micro_batch_size": "samples at once; by default the job chooses what is fastest and fits",
    "device_memory_gib": "the memory that the job may use, of one GPU or of one CPU rank",
    "model.optim.lr": "the peak learning rate",
    "model.peft.peft_scheme": "lora trains adapters only",
    "trainer.max_steps": "the run's length",
    "trainer.devices": "ranks on each node",
    "trainer.precision": "bf16, 16 or 32",
    "exp_manager.explicit_log_dir": "the run's folder",
}

_PLAN_KEYS = {
    "trainer.accelerator": "gpu plans for GPUs, even on a machine without one",
    "trainer.num_nodes": "nodes, each of trainer.devices ranks",
    "plan_file": "also write the figures there, as JSON",
}

_OPTIONS = {
    "--config-name RECIPE --help": "all of that recipe's keys",
    "--config-path DIR": "read the config from your own folder",
    "--cfg job": "print the config, and run nothing",
    "--multirun key=1,2": "run a job for each value",
}


def help_text(command: str) -> str:
    recipes = {name: _first_comment(RECIPE_FOLDER / f"{name}.yaml") for name in RECIPES}
    return "\n\n".join(
        [
            COMMANDS[command],
            f"usage: isotron {command} --config-name RECIPE [key=value ...]",
            _table("recipes", recipes),
            _table("common keys", COMMON_KEYS | (_PLAN_KEYS if command == "plan" else {})),
            _table("options", _OPTIONS),
        ]
    )


def _first_comment(path: Path) -> str:
    return path.read_text("utf-8").splitlines()[0].removeprefix("# ")


def _table(heading: str, rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join([f"{heading}:", *(f"  {name:{width}}  {text}" for name, text in rows.items())])
