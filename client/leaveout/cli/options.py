"""Options that several commands share."""

import csv
import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from leaveout.arguments import Measure, Output, Parameter

if TYPE_CHECKING:
    from leaveout.client import Client
    from leaveout.model import Model

Command = Callable[..., Any]

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FILE_OR_FOLDER = click.Path(exists=True, path_type=Path)
NEW_FILE = click.Path(dir_okay=False, path_type=Path)


def option(name: str, *more: str, **settings: Any) -> Any:
    """An option that is also a LEAVEOUT_* variable."""
    variable = "LEAVEOUT_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, *more, **{"envvar": variable, "show_envvar": True, "show_default": True, **settings})


def bundle(argument: str, make: Callable[..., Any], **options: Any) -> Callable[[Command], Command]:
    """Adds several options, and gives the command what `make` makes of them as one argument."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**given: Any) -> Any:
            own = {name: given.pop(name) for name in options}
            return command(**given, **{argument: make(**own)})

        return functools.reduce(lambda inner, add: add(inner), reversed(options.values()), run)

    return decorate


def _client(address: str, **settings: Any) -> "Client":
    from leaveout.client import Client

    return click.get_current_context().with_resource(Client(address, **settings))


def _model(name: str, version: str | None, **settings: Any) -> "Model":
    return _client(**settings).model(name, version)


_CONNECTION = {
    "address": option("--address", default="127.0.0.1:50051", help="The server."),
    "token": option("--token", help="Its bearer token."),
    "tls": option("--tls", is_flag=True, help="Use TLS, trusting the system's certificates."),
    "ca_cert": option("--ca-cert", type=FILE, help="Use TLS, trusting this PEM file."),
    "cert": option("--cert", type=FILE, help="The client's own certificate."),
    "key": option("--key", type=FILE, help="Its private key."),
}
with_client = bundle("client", _client, **_CONNECTION)
with_model = bundle(
    "model",
    _model,
    name=click.argument("name"),
    version=click.option("--version", help="[default: the latest that is ready]"),
    **_CONNECTION,
)


@dataclass(frozen=True)
class Fields:
    """The names of a file's columns."""

    text: str | None
    label: str | None
    completion: str | None
    messages: str | None
    id: str | None


with_fields = bundle(
    "fields",
    Fields,
    text=option("--text", metavar="COLUMN", help="The column of texts, or of prompts."),
    label=option("--label", metavar="COLUMN", help="The column of labels; or a table's several, with commas."),
    completion=option("--completion", metavar="COLUMN", help="A language model's column of completions."),
    messages=option("--messages", metavar="COLUMN", help="A language model's column of chats."),
    id=option("--id", metavar="COLUMN", help="The column of ids. [default: each record's line in the file]"),
)


def _measure(_context: click.Context, _option: click.Parameter, text: str | None) -> Measure:
    if match := re.fullmatch(r"(.+)\[(\d+)]", text or ""):
        return Output(int(match[2])) if match[1] == "output" else Parameter(match[1], int(match[2]))
    return text


with_measure = option(
    "--measure", callback=_measure, help="loss, margin, output[K], PARAMETER[K] or one of the model's own."
)


def _ids(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    try:
        ids = [key for text in given for key in next(csv.reader([text], skipinitialspace=True, strict=True))]
        return ids if given else None
    except csv.Error:
        raise click.BadParameter("list ids with commas, and put one that has a comma in double quotes") from None


with_ids = click.option(
    "--ids", multiple=True, callback=_ids, help="In place of --rows, their ids, with commas. It may be repeated."
)


def row_numbers(_context: click.Context, _option: click.Parameter, text: str | None) -> list[int] | None:
    if text is None:
        return None
    spans = [re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part.strip()) for part in text.split(",")]
    if not all(span and int(span[1]) <= int(span[2] or span[1]) for span in spans):
        raise click.BadParameter("list row numbers or ranges, as in 3,17,40-49")
    return [row for span in spans if span for row in range(int(span[1]), int(span[2] or span[1]) + 1)]
