"""The `ap2` command. A subcommand is imported only when it runs, so that serving never loads torch."""

import errno
import os
import re
import sys
from importlib.metadata import EntryPoint, entry_points, requires
from typing import Any

import click

from ap2serve.errors import Ap2Error, install_command

FULL_DISK = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_GROUP = "ap2serve.commands"
_BUILT_IN = ("serve", "predict", "select", "bench")
# Listing the commands must not import them.
_SUMMARIES = {
    "serve": "Serve models over HTTP.",
    "predict": "Score image files and folders, with no server.",
    "select": "Choose the images to label next (bulk extra).",
    "bench": "Measure each method's cost on this hardware.",
    "train": "Train with analytic dropout, calibrate and export (zoo extra).",
    "export": "Turn a trained classifier into a bundle (zoo extra).",
    "calibrate": "Refit a bundle's calibration on new data (zoo extra).",
    "evaluate": "Compare the quality of the methods (zoo extra).",
    "compare": "Say whether a new version is better than the old (zoo extra).",
    "diagnose": "Compare AP1 and AP2 with sampling, layer by layer (zoo extra).",
}


def _commands() -> dict[str, EntryPoint]:
    built_in = {name: EntryPoint(name, f"{__name__}.{name}:{name}", _GROUP) for name in _BUILT_IN}
    return built_in | {entry.name: entry for entry in entry_points(group=_GROUP)}


def _flush_output() -> None:
    """Here, where a full disk can be explained. What cannot be written is dropped, or Python would try at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_commands())

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        entry = _commands().get(cmd_name)
        command: click.Command | None = entry.load() if entry else None
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, _SUMMARIES.get(name, "")) for name in self.list_commands(ctx)])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            try:
                return super().invoke(ctx)
            finally:
                _flush_output()
        except OSError as error:
            if error.errno not in FULL_DISK:
                raise
            raise click.ClickException(
                f"{error.filename or 'The output'} is incomplete: {error.strerror}. "
                "Free some space, or write to another disk."
            ) from error
        except Ap2Error as error:
            raise click.ClickException(str(error)) from error
        except ModuleNotFoundError as error:
            missing, declared = (error.name or "").partition(".")[0], "\n".join(requires("ap2serve") or ())
            if not re.search(rf"^{missing.replace('_', '-')}[\[>].*extra ==", declared, re.MULTILINE):
                raise
            extra = "ray" if missing == "ray" else "bulk" if ctx.invoked_subcommand in _BUILT_IN else "zoo"
            raise click.ClickException(
                f"This command needs {missing}, from the {extra} extra. Run {install_command(extra)}."
            ) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="ap2serve")
def main() -> None:
    """Image classifiers that say how sure they are, in one pass."""
    # A name that the terminal's encoding lacks must not end a long run.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
