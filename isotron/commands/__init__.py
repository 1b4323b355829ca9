"""The `isotron` command, one module for each subcommand."""
