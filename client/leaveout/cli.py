"""The `leaveout` command. Each command imports what it needs, so that --help is quick."""

import gc
import logging
import signal
import threading
from pathlib import Path
from typing import Any

import click

from leaveout.errors import Error

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_DRAIN_SECONDS = 20


def option(name: str, **settings: Any) -> Any:
    """An option that is also a LEAVEOUT_* variable."""
    variable = "LEAVEOUT_" + name.removeprefix("--").replace("-", "_").upper()
    return click.option(name, envvar=variable, show_envvar=True, show_default=True, **settings)


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (Error, OSError) as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands)
@click.version_option(package_name="leaveout")
def main() -> None:
    """Which training rows made a model behave as it does, and what would change without them?"""


@main.command()
@option("--listen", default="127.0.0.1:50051", help="The gRPC address: HOST:PORT or unix:PATH.")
@option("--metrics", default="127.0.0.1:9464", help="The address of /metrics, or '' for none.")
@option(
    "--store",
    default=Path(click.get_app_dir("leaveout")) / "store",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder that holds registered models and their rows.",
)
@option("--redis", help="A Redis URL. Without one, an embedded Redis is started.")
@option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@option(
    "--memory",
    type=click.FloatRange(0.001),
    help="The device's budget in GiB. [default: 80% of a GPU, half of RAM]",
)
@option("--token", help="The bearer token that callers must send.")
@option("--tls-cert", type=_FILE, help="The server's certificate chain, as PEM.")
@option("--tls-key", type=_FILE, help="Its private key, as PEM.")
@option("--allow-unauthenticated", is_flag=True, help="Listen beyond this machine without a token.")
def serve(memory: float | None, **settings: Any) -> None:
    """Run the server."""
    from leaveout.in_process import needs_extra

    with needs_extra("server"):
        from leaveout_server.rpc.server import Config, Server

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    server = Server(Config(memory=None if memory is None else int(memory * 2**30), **settings))
    metrics = f", metrics at http://{server.metrics_address}/metrics" if server.metrics_address else ""
    click.echo(f"leaveout is serving on {server.address} ({server.device.torch}){metrics}")
    gc.freeze()  # or each full collection would walk all of torch, and stall a query
    stop.wait()
    server.close(_DRAIN_SECONDS)


@main.command()
@option(
    "--picture",
    default="leaveout-demo.png",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to write the picture.",
)
def demo(picture: Path) -> None:
    """Explain a wrong prediction on handwritten digits, and check the answer by refitting."""
    from leaveout.in_process import needs_extra

    with needs_extra("demo"):
        from leaveout.demo import run

    run(picture)
