"""The options that name a command's queries."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from leaveout.cli.options import FILE_OR_FOLDER, Command, Fields, bundle, option, with_fields

if TYPE_CHECKING:
    from leaveout.model import Model


def _label_reader(model: "Model", numbered: bool) -> Any:
    from leaveout.cli.file_rows import label_reader

    return label_reader(model._reader.class_names or model.info.classes, numbered)


@contextmanager
def from_file(model: "Model", path: Path, fields: Fields, noun: str) -> Iterator[Any]:
    from leaveout.cli.file_rows import FileRows
    from leaveout.v1.preparation_pb2 import TableColumn, TablePreparation

    info, table = model.info, model._reader.preparation.table
    if info.takes is None and info.columns:
        table = TablePreparation(columns=[TableColumn(name=name) for name in info.columns])
    takes = "table" if table.columns else info.takes
    rows = FileRows(path, fields, takes, _label_reader(model, takes == "text"), table, info.target_columns)
    with rows.located(noun):
        yield rows.stream()


@dataclass(frozen=True)
class Queries:
    path: Path | None
    given: tuple[str, ...]
    targets: tuple[str, ...]

    @contextmanager
    def read(self, model: "Model", fields: Fields) -> Iterator[Any]:
        """Gives the queries, or None if there are none."""
        if self.path and (self.given or self.targets):
            raise click.UsageError("choose either --queries, or --query with its --target")
        if self.path:
            with from_file(model, self.path, fields, "query") as rows:
                yield rows
        else:
            yield self._listed(model) if self.given or self.targets else None

    def _listed(self, model: "Model") -> tuple[list[str], list[Any] | None]:
        if model.info.takes not in ("text", "image"):
            raise click.UsageError("--query is for models of text or images; give a table's rows as --queries")
        if len(self.targets) not in (0, len(self.given)):
            raise click.UsageError("give a --target for every --query, or for none")
        read = str if model._reader.task.generative else _label_reader(model, True)
        targets = []
        for target in self.targets:
            try:
                targets.append(read(target))
            except ValueError as error:
                raise click.UsageError(f"the --target {target!r} {error}") from None
        return list(self.given), targets or None


def with_queries(command: Command) -> Command:
    return bundle(
        "queries",
        Queries,
        path=option("--queries", "path", type=FILE_OR_FOLDER, help="A file of queries, or a folder of images."),
        given=click.option("--query", "given", multiple=True, help="One text, or an image's path. It may be repeated."),
        targets=click.option("--target", "targets", multiple=True, help="The label or completion of each --query."),
    )(with_fields(command))
