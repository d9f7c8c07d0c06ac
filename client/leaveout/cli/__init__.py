"""The `leaveout` command. Each command imports what it needs, so that --help is quick."""

from typing import Any

import click

from leaveout.cli import ask, models, serve
from leaveout.wire.errors import Error


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:
            raise  # click ends quietly, as `| head` expects
        except (Error, OSError) as error:
            from leaveout.display.tables import printable

            raise click.ClickException("\n".join(map(printable, str(error).split("\n")))) from None


@click.group(
    cls=_Commands,
    commands=[
        *(serve.serve, serve.demo, models.register, models.models, models.delete, models.rows, ask.influence, ask.loo),
        *(ask.suspects, ask.flip, ask.score_new, ask.validate, ask.report),
    ],
)
@click.version_option(package_name="leaveout")
def main() -> None:
    """Which training rows made a model behave as it does, and what would change without them?"""
