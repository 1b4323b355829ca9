"""`isotron preprocess`, under NeMo's name for it."""

import sys

from isotron.commands.main import main

if __name__ == "__main__":
    main(["preprocess", *sys.argv[1:]])
