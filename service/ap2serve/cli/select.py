"""`ap2 select`."""

import json

import click

from ap2serve.bulk.inputs import listed_paths
from ap2serve.bulk.label_studio import COLUMNS, LOCAL_FILES, task
from ap2serve.bulk.selection import STRATEGIES
from ap2serve.flags import format_option, seed_option
from ap2serve.text import counted, printable


@click.command()
@click.argument("scores")
@click.option("--count", type=click.IntRange(min=1), required=True, help="How many images to choose.")
@click.option(
    "--strategy",
    type=click.Choice(STRATEGIES, case_sensitive=False),
    default=STRATEGIES[0],
    help="diverse: uncertain and unlike each other.",
)
@click.option("--exclude", metavar="LIST", multiple=True, help="Images to pass over, one a line. Repeatable.")
@format_option("list", "label-studio", default="list")
@click.option("--url-prefix", default=LOCAL_FILES, help="What Label Studio needs before a file's name.")
@seed_option
def select(
    scores: str,
    count: int,
    strategy: str,
    exclude: tuple[str, ...],
    form: str,
    url_prefix: str,
    seed: int,
) -> None:
    """Choose the images to label next, from what `ap2 predict --out SCORES` wrote."""
    from ap2serve.bulk.pool import Pool  # these need the bulk extra
    from ap2serve.cli.archive import storage_errors

    with storage_errors():
        pool = Pool(scores, (path for listing in exclude for path in listed_paths(listing)))
        rows = pool.rows(pool.choose(strategy, count, seed), COLUMNS).to_pylist()
    if len(rows) < count:
        click.echo(f"Only {counted(len(rows), 'image is', 'images are')} left to choose from.", err=True)
    if form == "list":
        for row in rows:
            click.echo(printable(row["name"]))
    else:
        click.echo(json.dumps([task(row, pool.job, url_prefix) for row in rows], indent=1))
