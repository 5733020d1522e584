"""`python -m ap2serve` is the `ap2` command."""

from ap2serve.cli import main

if __name__ == "__main__":
    main(prog_name="ap2")
