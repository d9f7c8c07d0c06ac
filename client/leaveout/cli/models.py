"""The commands that register, list and delete models, and fetch their rows."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from leaveout.cli.options import FILE_OR_FOLDER, Fields, option, row_numbers, with_client, with_fields, with_model
from leaveout.cli.output import Output, plain, with_output
from leaveout.wire.tasks import token_task

if TYPE_CHECKING:
    from leaveout.client import Client
    from leaveout.info import ModelInfo
    from leaveout.model import Model

_LISTED = ("name", "version", "state", "rows", "parameters", "regime", "curvature", "index")
_as_json = option("--json", "as_json", is_flag=True, help="Print one line of JSON for each version.")


def _show(infos: "list[ModelInfo]", as_json: bool) -> None:
    from leaveout.display.tables import format_table

    if as_json:
        click.echo("".join(json.dumps(plain(info)) + "\n" for info in infos), nl=False)
    else:
        click.echo(format_table("", {name: [getattr(x, name) or "" for x in infos] for name in _LISTED}, len(infos)))


@click.command()
@click.argument("name")
@click.argument("model")
@option(
    "--train",
    required=True,
    type=FILE_OR_FOLDER,
    help="CSV, TSV, JSON Lines, Parquet, or a folder for each class of images.",
)
@with_fields
@option("--classes", help="The labels in the order of the model's outputs, separated by commas. [default: its own]")
@option("--max-length", type=click.IntRange(1), help="Cut texts to this many tokens, rather than refuse longer ones.")
@option("--parameters", multiple=True, metavar="GLOB", help="Score only these parameters. It may be repeated.")
@option("--l2", type=click.FloatRange(0), help="SGD's weight decay. Leave it out for AdamW.")
@option("--curvature", default="auto", type=click.Choice(["auto", "exact", "ekfac"]))
@option("--damping", type=click.FloatRange(0), help="[default: chosen by the server]")
@option("--index-bytes", type=click.IntRange(1), help="The most that the index may take. [default: what fits]")
@option("--no-wait", is_flag=True, help="Return once the version is stored, while it builds.")
@_as_json
@with_client
def register(client: "Client", name: str, model: str, train: Path, fields: Fields, **options: Any) -> None:
    """Register the Hugging Face folder or hub name MODEL, with its training rows, as NAME."""
    client.models()  # a wrong address or token should show before a long load
    from leaveout.cli import pretrained
    from leaveout.cli.file_rows import FileRows, label_reader
    from leaveout.data.images import image_files

    as_json, no_wait, classes = map(options.pop, ("as_json", "no_wait", "classes"))
    module, own = pretrained.load(model)
    takes, generative, labels = "image" if "images" in own else "text", token_task(own["loss"]).generative, None
    if train.is_dir() != (takes == "image"):
        wanted = "a folder of images" if takes == "image" else "a file of texts"
        raise click.UsageError(f"the model takes {wanted} as --train")
    if takes == "text" and not generative and not fields.label:
        raise click.UsageError("the model is a classifier, so name the file's column of labels with --label")
    if generative and fields.label:
        raise click.UsageError("the model is a language model, so it takes --completion and not --label")
    if own["loss"] == "cross_entropy":
        labels = [label for _, label in sorted(module.config.id2label.items())]
        if labels[0] == "LABEL_0":
            labels = list(image_files(train).classes if takes == "image" else range(len(labels)))
        labels = [label.strip() for label in classes.split(",")] if classes else labels
    rows = FileRows(train, fields, takes, label_reader(labels, numbered=takes == "text"))
    with rows.located("training row"):
        options |= own | {"classes": labels, "parameters": options["parameters"] or None, "wait": not no_wait}
        _show([client.register(name, module, rows.stream(), **options).info], as_json)


@click.command()
@_as_json
@with_client
def models(client: "Client", as_json: bool) -> None:
    """List every version of every model."""
    _show(client.models(), as_json)


@click.command()
@click.argument("name")
@click.option("--version", help="The one version to delete.")
@click.option("--all-versions", is_flag=True, help="Delete every version.")
@_as_json
@with_client
def delete(client: "Client", name: str, version: str | None, all_versions: bool, as_json: bool) -> None:
    """Delete versions of NAME, with their training rows."""
    if bool(version) == all_versions:
        raise click.UsageError("choose either --version or --all-versions")
    for gone in client.delete(name, version, all_versions=all_versions):
        click.echo(json.dumps({"name": name, "version": gone}) if as_json else f"deleted {name} {gone}")


@click.command()
@with_model
@click.option("--rows", "numbers", callback=row_numbers, help="Row numbers from 0, as in 3,17,40-49.")
@click.option("--id", "ids", multiple=True, help="A row's id. It may be repeated.")
@with_output
def rows(model: "Model", numbers: list[int] | None, ids: tuple[str, ...], output: Output) -> None:
    """Show training rows of NAME, by number or by id."""
    output.show([model.rows(numbers, ids=list(ids) or None)])
