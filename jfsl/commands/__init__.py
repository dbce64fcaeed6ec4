"""What the jfsl command does, one file per subcommand."""
