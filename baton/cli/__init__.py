"""The `baton` command and its subcommands."""
