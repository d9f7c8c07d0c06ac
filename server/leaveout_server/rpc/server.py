"""Puts the server together."""

import ipaddress
import logging
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from leaveout.v1.influence_service_pb2_grpc import add_InfluenceServiceServicer_to_server
from leaveout.v1.model_service_pb2_grpc import add_ModelServiceServicer_to_server
from leaveout.wire.errors import InvalidArgument, Unavailable
from leaveout.wire.limits import LARGEST_REQUEST_BYTES
from leaveout_server.distributed.leader import Leader
from leaveout_server.distributed.world import World, place_on_node, world_size
from leaveout_server.rpc.access import Tokens
from leaveout_server.rpc.influence import InfluenceService
from leaveout_server.rpc.interceptor import Interceptor
from leaveout_server.rpc.models import ModelService
from leaveout_server.runtime.build import Builder
from leaveout_server.runtime.catalog import Catalog
from leaveout_server.runtime.device import choose_device, host_bytes
from leaveout_server.runtime.follower import Follower
from leaveout_server.runtime.loaded import LoadedVersions
from leaveout_server.runtime.loader import Loader
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.runtime.upkeep import Upkeep
from leaveout_server.storage.cache import Cache
from leaveout_server.storage.disk_cache import DiskCache
from leaveout_server.storage.embedded import EmbeddedRedis
from leaveout_server.storage.redis_cache import RedisCache
from leaveout_server.storage.store import Key, Store

_SERVICES = ("leaveout.v1.InfluenceService", "leaveout.v1.ModelService")
# Fewer calls are admitted than there are threads, so that health checks and refusals always find one.
_SPARE_THREADS = 32
_OPTIONS = [
    ("grpc.max_receive_message_length", LARGEST_REQUEST_BYTES),
    ("grpc.so_reuseport", 0),  # or a second server would silently take half of the calls
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Config:
    listen: str
    store: Path
    metrics: str | None = None
    health: str | None = None
    redis: str | None = field(default=None, repr=False)
    redis_password: str | None = field(default=None, repr=False)
    device: str = "auto"
    memory: int | None = None
    token: str | None = field(default=None, repr=False)
    read_token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_client_ca: Path | None = None
    allow_unauthenticated: bool = False
    max_calls: int = 128
    max_upload: int = 2**40
    keep_versions: int | None = None
    cache_dir: Path | None = None
    cache_size: int | None = None


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdigit() or int(port) > 65535:
        raise InvalidArgument(f"{address!r} is not an address; use HOST:PORT, such as 127.0.0.1:50051")
    return host, int(port)


def _is_local(address: str) -> bool:
    if address.startswith("unix:"):
        return True
    host = _host_and_port(address)[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _credentials(config: Config) -> grpc.ServerCredentials | None:
    if not (config.tls_cert and config.tls_key):
        return None
    callers = config.tls_client_ca.read_bytes() if config.tls_client_ca else None
    pair = config.tls_key.read_bytes(), config.tls_cert.read_bytes()
    return grpc.ssl_server_credentials([pair], callers, require_client_auth=callers is not None)


def _start(server: grpc.Server, address: str, credentials: grpc.ServerCredentials | None, stack: ExitStack) -> str:
    """Returns the address, with the port that was chosen for a 0."""
    host = None if address.startswith("unix:") else _host_and_port(address)[0]
    try:
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
    except RuntimeError:
        causes = "the port is free" + " and that the key matches the certificate" * bool(credentials)
        raise Unavailable(f"cannot listen on {address}; check that {causes}") from None
    server.start()
    stack.callback(lambda: server.stop(None).wait())
    return f"{host}:{port}" if host else address


def _open_cache(config: Config, store: Store, metrics: Metrics, stack: ExitStack) -> Cache:
    ranks_here = place_on_node()[1]
    disk = DiskCache(config.cache_dir, config.cache_size and config.cache_size // ranks_here)
    metrics.disk_cache.set_function(lambda: disk.bytes)
    url, password = config.redis, config.redis_password
    if not url:
        try:
            url, password = stack.enter_context(closing(EmbeddedRedis(host_bytes() // 4))).url, None
        except Unavailable as error:
            log.info(f"caching on local disk, as {error}", extra={"fields": {"folder": str(disk.parent)}})
    redis = RedisCache(url, lambda kind: metrics.redis_faults.labels(kind).inc(), password) if url else None
    pending_bytes = host_bytes() // 16 // ranks_here
    cache = Cache(redis, disk, lambda prefix: store.has(Key(*prefix.split(":")[:2])), world_size(), pending_bytes)
    return stack.enter_context(closing(cache))


class Server:
    """Serves from the moment it is made until `close`."""

    def __init__(self, config: Config, world: World | None = None) -> None:
        """With a `world`, this is its rank 0."""
        self._tokens = Tokens(config.token, config.read_token)
        if not (_is_local(config.listen) or self._tokens or config.tls_client_ca or config.allow_unauthenticated):
            raise InvalidArgument(
                f"listening on {config.listen} would open the training rows to the network; "
                "set --token or --tls-client-ca, or else --allow-unauthenticated"
            )
        if bool(config.tls_cert) != bool(config.tls_key) or (config.tls_client_ca and not config.tls_key):
            raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
        self.device, self.metrics = choose_device(config.device, config.memory), Metrics()
        self.metrics_address: str | None = None
        with ExitStack() as stack:
            self.metrics.ranks.set(world.size if world else 1)
            leader = stack.enter_context(closing(Leader(world))) if world else None
            store, loaded = Store(config.store), LoadedVersions(self.device, self.metrics)
            builder = Builder(self.device, self.metrics, loaded.make_room, leader)
            catalog = Catalog(store, _open_cache(config, store, self.metrics, stack), loaded, builder)
            loader = stack.enter_context(closing(Loader(catalog, config.keep_versions)))
            if config.metrics:
                self._serve_metrics(config.metrics, stack)
            self._serve(config, loader, stack)
            stack.callback(Upkeep(loader, self.metrics).close)
            self._running = stack.pop_all()

    def _serve_metrics(self, address: str, stack: ExitStack) -> None:
        host, port = _host_and_port(address)
        try:
            exporter, _ = prometheus_client.start_http_server(port, host.strip("[]"), self.metrics.registry)
        except OSError as error:
            raise Unavailable(
                f"cannot serve metrics on {address}: {error.strerror}; choose another --metrics"
            ) from None
        stack.callback(exporter.server_close)
        stack.callback(exporter.shutdown)
        self.metrics_address = f"{host}:{exporter.server_port}"

    def _serve(self, config: Config, loader: Loader, stack: ExitStack) -> None:
        self._grpc = server = grpc.server(
            stack.enter_context(ThreadPoolExecutor(config.max_calls + _SPARE_THREADS, "leaveout-rpc")),
            interceptors=[Interceptor(self.metrics, self._tokens, config.max_calls)],
            options=_OPTIONS,
        )
        add_InfluenceServiceServicer_to_server(InfluenceService(loader, self.metrics), server)
        add_ModelServiceServicer_to_server(ModelService(loader, self.metrics, config.max_upload), server)
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for service in _SERVICES:
            self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection((*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        self.address = _start(server, config.listen, _credentials(config), stack)
        self.health_address: str | None = None
        if config.health:
            # Kubernetes' probes speak no TLS.
            threads = stack.enter_context(ThreadPoolExecutor(4, "leaveout-health"))
            probed = grpc.server(threads, options=[("grpc.so_reuseport", 0)])
            health_pb2_grpc.add_HealthServicer_to_server(self._health, probed)
            self.health_address = _start(probed, config.health, None, stack)

    def close(self, grace_seconds: float = 0) -> None:
        """Lets calls in progress finish for that long."""
        self._health.enter_graceful_shutdown()
        self._grpc.stop(grace_seconds).wait()
        self._running.close()


def join_world(config: Config, stop: threading.Event) -> World | None:
    """Meets the other ranks, if torchrun has started any."""
    if world_size() == 1:
        return None
    if not config.redis:
        raise InvalidArgument("several ranks need one Redis that they all share; set --redis")
    if place_on_node()[1] == world_size():  # ranks do not check who is calling, and these need no network
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    return World(choose_device(config.device, config.memory).torch, stop)


def follow(config: Config, world: World) -> None:
    """Runs a rank other than 0, until rank 0 stops it."""
    store, metrics = Store(config.store), Metrics()
    with ExitStack() as stack:
        cache = _open_cache(config, store, metrics, stack)
        Follower(world, store, cache, choose_device(config.device, config.memory), metrics).follow()
