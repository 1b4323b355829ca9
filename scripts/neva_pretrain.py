"""`isotron train --config-name neva_pretrain`, under NeMo's name for it."""

import sys

from isotron.commands.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]], default_recipe="neva_pretrain", nemo_config="neva_config")
