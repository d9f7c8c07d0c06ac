"""The commands that ask which rows drove an output, and what would change without some."""

from typing import TYPE_CHECKING, Any

import click

from leaveout.arguments import Measure
from leaveout.cli.options import Fields, option, row_numbers, with_ids, with_measure, with_model
from leaveout.cli.output import Output, with_output
from leaveout.cli.queries import Queries, with_queries

if TYPE_CHECKING:
    from leaveout.model import Model


def is_readable(model: "Model") -> bool:
    """Whether its rows are worth showing beside their numbers."""
    return bool(model.info.takes or model.info.columns)


@click.command()
@with_model
@with_queries
@with_measure
@option("--top-k", default=10, type=click.IntRange(1), help="How many rows to show for each query.")
@option("--select", default="magnitude", type=click.Choice(["magnitude", "positive", "negative"]))
@option("--aggregate", is_flag=True, help="One result, for the mean over the queries.")
@option("--refine", default=0, type=click.IntRange(0), help="The most conjugate-gradient steps.")
@click.option("--rows", callback=row_numbers, help="Consider only these row numbers, as in 3,17,40-49.")
@with_ids
@with_output
def influence(model: "Model", queries: Queries, fields: Fields, output: Output, **options: Any) -> None:
    """Which training rows of NAME drove these outputs?

    A score is the change in the measure if the row is removed.
    """
    with queries.read(model, fields) as asked:
        results = model.influence(asked, with_rows=is_readable(model), **options)
        output.show(results, per_query=not options["aggregate"])


@click.command()
@with_model
@click.option("--rows", callback=row_numbers, help="Row numbers from 0, as in 3,17,40-49. [default: all]")
@with_ids
@option("--method", default="auto", type=click.Choice(["auto", "first_order", "newton", "refit"]))
@with_queries
@with_measure
@with_output
def loo(
    model: "Model",
    rows: list[int] | None,
    ids: list[str] | None,
    method: str,
    queries: Queries,
    fields: Fields,
    measure: Measure,
    output: Output,
) -> None:
    """What if training rows of NAME were left out?

    Without queries, each row's own loss had it alone been left out. With them, what leaving --rows out together
    does to each query.
    """
    with queries.read(model, fields) as asked:
        if asked is None and measure is None:
            output.show([model.leave_one_out(rows, ids=ids, method=method)])
        elif (rows is None) == (ids is None):
            raise click.UsageError("name either the --rows or the --ids to leave out together")
        else:
            output.show([model.without(rows, asked, ids=ids, measure=measure, method=method)])
