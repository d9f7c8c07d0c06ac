"""Puts the server together."""

import ipaddress
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from leaveout.errors import InvalidArgument, Unavailable
from leaveout.limits import LARGEST_REQUEST_BYTES
from leaveout.v1 import influence_service_pb2_grpc, model_service_pb2_grpc
from leaveout_server.rpc.influence import InfluenceService
from leaveout_server.rpc.interceptor import Interceptor
from leaveout_server.rpc.models import ModelService
from leaveout_server.runtime.catalog import Catalog
from leaveout_server.runtime.device import choose_device, host_bytes
from leaveout_server.runtime.metrics import Metrics
from leaveout_server.storage.cache import Cache
from leaveout_server.storage.embedded import EmbeddedRedis
from leaveout_server.storage.store import Store

_SERVICES = ("leaveout.v1.InfluenceService", "leaveout.v1.ModelService")
# Fewer calls are admitted than there are threads, so that health checks always find one.
_MOST_CALLS = 128
_THREADS = _MOST_CALLS + 16


@dataclass(frozen=True)
class Config:
    listen: str
    store: Path
    metrics: str | None = None
    redis: str | None = field(default=None, repr=False)
    device: str = "auto"
    memory: int | None = None
    token: str | None = field(default=None, repr=False)
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_unauthenticated: bool = False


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


class Server:
    """Serves from the moment it is made until `close`."""

    def __init__(self, config: Config) -> None:
        if not (_is_local(config.listen) or config.token or config.allow_unauthenticated):
            raise InvalidArgument(
                f"listening on {config.listen} would open the training rows to the network; "
                "set --token, or --allow-unauthenticated"
            )
        if bool(config.tls_cert) != bool(config.tls_key):
            raise InvalidArgument("TLS needs both --tls-cert and --tls-key")
        self.device, self.metrics = choose_device(config.device, config.memory), Metrics()
        self.metrics_address: str | None = None
        with ExitStack() as stack:
            catalog = self._open_catalog(config, stack)
            if config.metrics:
                self._serve_metrics(config.metrics, stack)
            self._serve(config, catalog, stack)
            catalog.resume_builds()
            self._running = stack.pop_all()

    def _open_catalog(self, config: Config, stack: ExitStack) -> Catalog:
        store, url = Store(config.store), config.redis
        if not url:
            embedded = EmbeddedRedis(host_bytes() // 4)
            stack.callback(embedded.close)
            url = embedded.url
        cache = Cache(url, lambda kind: self.metrics.redis_faults.labels(kind).inc())
        stack.callback(cache.close)
        catalog = Catalog(store, cache, self.device, self.metrics)
        stack.callback(catalog.close)
        return catalog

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

    def _serve(self, config: Config, catalog: Catalog, stack: ExitStack) -> None:
        self._grpc = server = grpc.server(
            stack.enter_context(ThreadPoolExecutor(_THREADS, "leaveout-rpc")),
            interceptors=[Interceptor(self.metrics, config.token, _MOST_CALLS)],
            # With so_reuseport, a second server would silently take half of the calls.
            options=[("grpc.max_receive_message_length", LARGEST_REQUEST_BYTES), ("grpc.so_reuseport", 0)],
        )
        influence_service_pb2_grpc.add_InfluenceServiceServicer_to_server(
            InfluenceService(catalog, self.metrics), server
        )
        model_service_pb2_grpc.add_ModelServiceServicer_to_server(ModelService(catalog, self.metrics), server)
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        for service in _SERVICES:
            self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        reflection.enable_server_reflection((*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
        try:
            if config.tls_cert and config.tls_key:
                pair = (config.tls_key.read_bytes(), config.tls_cert.read_bytes())
                port = server.add_secure_port(config.listen, grpc.ssl_server_credentials([pair]))
            else:
                port = server.add_insecure_port(config.listen)
        except RuntimeError:
            causes = "the port is free" + " and that the key matches the certificate" * bool(config.tls_key)
            raise Unavailable(f"cannot listen on {config.listen}; check that {causes}") from None
        unix = config.listen.startswith("unix:")
        self.address = config.listen if unix else f"{_host_and_port(config.listen)[0]}:{port}"
        server.start()
        stack.callback(lambda: server.stop(None).wait())

    def close(self, grace_seconds: float = 0) -> None:
        """Lets calls in progress finish for that long."""
        self._health.enter_graceful_shutdown()
        self._grpc.stop(grace_seconds).wait()
        self._running.close()
