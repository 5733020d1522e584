"""The zoo's subcommands of `ap2`."""
