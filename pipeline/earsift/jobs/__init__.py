"""Job files: TOML files that run several commands in sequence."""
