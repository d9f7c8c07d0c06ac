"""The commands that run a server."""

import gc
import os
import signal
import sys
import threading
from pathlib import Path
from typing import Any

import click

from leaveout.cli.options import FILE, NEW_FILE, option
from leaveout.wire.extras import needs_extra

_GIBIBYTES = click.FloatRange(1e-6)


@click.command()
@option("--listen", default="127.0.0.1:50051", help="The gRPC address: HOST:PORT or unix:PATH.")
@option("--metrics", default="127.0.0.1:9464", help="The address of /metrics, or '' for none.")
@option("--health", help="A second address, without TLS, that answers only health checks.")
@option(
    "--store",
    default=Path(click.get_app_dir("leaveout")) / "store",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder that holds registered models and their rows.",
)
@option("--redis", help="The URL of a Redis, or of a Cluster's node. Without one, PATH's is started, if it has one.")
@option("--redis-password", help="Its password, unless the URL has it.")
@option(
    "--cache-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder on local disk, for what Redis cannot take. [default: $TMPDIR or /var/tmp]",
)
@option("--cache-size", type=_GIBIBYTES, help="The most to keep there, in GiB. [default: half of the free space]")
@option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
@option("--memory", type=_GIBIBYTES, help="The device's budget in GiB. [default: 80% of a GPU, half of RAM]")
@option("--token", help="Bearer tokens that may do everything, separated by commas.")
@option("--read-token", help="Bearer tokens that may ask, but not register or delete.")
@option("--tls-cert", type=FILE, help="The server's certificate chain, as PEM.")
@option("--tls-key", type=FILE, help="Its private key, as PEM.")
@option("--tls-client-ca", type=FILE, help="Accept only callers with a certificate from this authority.")
@option(
    "--allow-unauthenticated", is_flag=True, help="Listen beyond this machine with no token or client certificates."
)
@option("--max-calls", default=128, type=click.IntRange(1), help="Calls at once. More are turned away.")
@option("--max-upload", default=1024.0, type=_GIBIBYTES, help="The largest upload, in GiB.")
@option("--keep-versions", type=click.IntRange(1), help="Delete all but this many ready versions of each name.")
@option("--drain-seconds", default=20.0, type=click.FloatRange(0), help="How long calls may go on after SIGTERM.")
@option("--log-format", type=click.Choice(["text", "json"]), help="[default: text on a terminal, else json]")
@option("--log-level", default="info", type=click.Choice(["info", "warning", "error"]), help="info logs each call.")
def serve(
    memory: float | None,
    cache_size: float | None,
    max_upload: float,
    drain_seconds: float,
    log_format: str | None,
    log_level: str,
    **settings: Any,
) -> None:
    """Run the server."""
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors; torch reads it when it loads
    with needs_extra("server"):
        from leaveout_server.rpc import logs
        from leaveout_server.rpc.server import Config, Server, follow, join_world
        from leaveout_server.runtime import process

    logs.configure(log_level, log_format == "json" if log_format else not sys.stderr.isatty())
    process.tune()
    budget, on_disk = (None if size is None else int(size * 2**30) for size in (memory, cache_size))
    config = Config(memory=budget, cache_size=on_disk, max_upload=int(max_upload * 2**30), **settings)
    stop, signalled = threading.Event(), threading.Event()  # any rank's signal sets the first
    world = join_world(config, stop)

    def on_signal(*_: object) -> None:
        signalled.set()
        stop.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, on_signal)
    gc.freeze()  # or each full collection would walk all of torch, and stall a query
    if world and world.rank:
        follow(config, world)
    else:
        server = Server(config, world)
        metrics = f", metrics at http://{server.metrics_address}/metrics" if server.metrics_address else ""
        health = f", health on {server.health_address}" if server.health_address else ""
        click.echo(f"leaveout is serving on {server.address} ({server.device.torch}){metrics}{health}")
        # A signal may go to another thread, and Python then handles it only once this one wakes.
        while not stop.wait(0.2) and not (world and world.lost.is_set()):
            pass
        server.close(0 if world and world.lost.is_set() else drain_seconds)
    if world:
        world.close()
    # After a clean exit, torchrun would not restart this rank, but wait five minutes for the other nodes.
    if not signalled.is_set():
        raise click.ClickException("another rank has ended; torchrun restarts the group if it has --max-restarts")


@click.command()
@option("--picture", default="leaveout-demo.png", type=NEW_FILE, help="Where to write the picture.")
def demo(picture: Path) -> None:
    """Explain a wrong prediction on handwritten digits, and check the answer by refitting."""
    with needs_extra("demo"):
        from leaveout.cli.demo import run

    run(picture)
