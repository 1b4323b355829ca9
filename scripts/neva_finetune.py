"""`isotron train --config-name neva_sft`, under NeMo's name for it."""

import sys

from isotron.commands.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]], default_recipe="neva_sft", nemo_config="neva_finetune")
