"""The commands that ask a model questions."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from leaveout.arguments import Measure
from leaveout.cli.options import (
    FILE_OR_FOLDER,
    NEW_FILE,
    Fields,
    option,
    row_numbers,
    with_ids,
    with_measure,
    with_model,
)
from leaveout.cli.output import Output, show_notes, with_output
from leaveout.cli.queries import Queries, from_file, with_queries

if TYPE_CHECKING:
    from leaveout.model import Model
_COUNT = click.IntRange(1)


def _is_readable(model: "Model") -> bool:
    """Whether its rows are worth showing beside their numbers."""
    return bool(model.info.takes or model.info.columns)


@click.command()
@with_model
@with_queries
@with_measure
@option("--top-k", default=10, type=_COUNT, help="How many rows to show for each query.")
@option("--select", default="magnitude", type=click.Choice(["magnitude", "positive", "negative"]))
@option("--aggregate", is_flag=True, help="One result, for the mean over the queries.")
@option("--refine", default=0, type=click.IntRange(0), help="The most conjugate-gradient steps.")
@option("--exhaustive", is_flag=True, help="Find the exact order, which may run the model on every row.")
@click.option("--rows", callback=row_numbers, help="Consider only these row numbers, as in 3,17,40-49.")
@with_ids
@with_output
def influence(model: "Model", queries: Queries, fields: Fields, output: Output, **options: Any) -> None:
    """Which training rows of NAME drove these outputs?

    A score is the change in the measure if the row is removed.
    """
    with queries.read(model, fields) as asked:
        results = model.influence(asked, with_rows=_is_readable(model), **options)
        output.show(results, per_query=not options["aggregate"])


@click.command()
@with_model
@click.option("--rows", callback=row_numbers, help="Row numbers from 0, as in 3,17,40-49. [default: all]")
@with_ids
@option("--method", default="auto", type=click.Choice(["auto", "first_order", "newton", "refit"]))
@with_queries
@with_measure
@with_output
def loo(model: "Model", queries: Queries, fields: Fields, measure: Measure, output: Output, **options: Any) -> None:
    """What if training rows of NAME were left out?

    Without queries, each row's own loss had it alone been left out. With them, what leaving --rows out together
    does to each query.
    """
    with queries.read(model, fields) as asked:
        if asked is None and measure is None:
            output.show([model.leave_one_out(**options)])
        elif (options["rows"] is None) == (options["ids"] is None):
            raise click.UsageError("name either the --rows or the --ids to leave out together")
        else:
            output.show([model.without(queries=asked, measure=measure, **options)])


@click.command()
@with_model
@option("--top-k", default=100, type=_COUNT, help="How many rows to show.")
@with_output
def suspects(model: "Model", top_k: int, output: Output) -> None:
    """Which training rows of NAME probably have the wrong label?"""
    output.show([model.suspects(top_k, with_rows=_is_readable(model))])


@click.command()
@with_model
@with_queries
@with_measure
@option("--threshold", default=0.0, help="The value that the measure is to cross.")
@option("--max-rows", type=_COUNT, help="The most rows to remove. [default: a quarter]")
@with_output
def flip(model: "Model", queries: Queries, fields: Fields, measure: Measure, output: Output, **options: Any) -> None:
    """Which few training rows of NAME would, if removed, flip one prediction or a parameter's sign?"""
    with queries.read(model, fields) as asked:
        output.show([model.smallest_flip(asked, measure=measure or "margin", **options)])


@click.command("score-new")
@with_model
@option("--candidates", required=True, type=FILE_OR_FOLDER, help="Rows that were never trained on, with their labels.")
@with_queries
@with_measure
@with_output
def score_new(
    model: "Model", candidates: Path, queries: Queries, fields: Fields, measure: Measure, output: Output
) -> None:
    """What would adding each candidate to NAME's training rows do to the queries' mean?"""
    import numpy as np

    from leaveout.data.chunks import Stream
    from leaveout.results import NewRows

    with queries.read(model, fields) as asked, from_file(model, candidates, fields, "candidate") as new:
        chunks = list(new.chunks)
        (scores,), notes = model._score_new(Stream(chunks), asked, measure, aggregate=True, timeout=None)
    ids, order = np.array([key for chunk in chunks for key in chunk.ids], object), np.argsort(scores, kind="stable")
    output.show([NewRows(order, ids[order], scores[order], tuple(notes))])


@click.command()
@with_model
@with_queries
@with_measure
@option("--groups", type=_COUNT, help="How many groups to refit without. [default: 16]")
@option("--group-size", type=_COUNT, help="The rows in each. [default: 1% at an optimum, else 10%]")
@option("--steps", type=_COUNT, help="The steps of each training run, for a network.")
@with_output
def validate(model: "Model", queries: Queries, fields: Fields, output: Output, **options: Any) -> None:
    """How well do NAME's scores match real refits?"""
    with queries.read(model, fields) as asked:
        output.show([model.validate(asked, **options)])


@click.command()
@with_model
@with_queries
@with_measure
@option("--out", default="leaveout-report.html", type=NEW_FILE, help="Where to write the page.")
@option("--top-k", default=5, type=_COUNT, help="How many helping and hurting rows to show for each query.")
@option("--suspects", default=20, type=click.IntRange(0), help="How many suspects to show.")
@option("--no-validate", is_flag=True, help="Leave the validation out. On a large model it takes minutes.")
def report(model: "Model", queries: Queries, fields: Fields, out: Path, no_validate: bool, **options: Any) -> None:
    """Write one HTML page about NAME and some queries."""
    with queries.read(model, fields) as asked:
        page = model.report(asked, validate=not no_validate, **options)
    page.save(out)
    show_notes(page.notes)
    click.echo(f"wrote {click.format_filename(out)}")
