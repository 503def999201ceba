"""The `yolod` command: the parser, and one module per subcommand."""
