"""The server's Prometheus metrics. No label holds anything from a user's data."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_CALLS = (1, 2, 4, 8, 16, 32, 64, 128)
_RPC = ("grpc_type", "grpc_service", "grpc_method")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter, gauge = partial(Counter, registry=registry), partial(Gauge, registry=registry)
        histogram = partial(Histogram, buckets=_SECONDS, registry=registry)
        self.started = counter("grpc_server_started", "Calls started.", _RPC)
        self.handled = counter("grpc_server_handled", "Calls finished.", (*_RPC, "grpc_code"))
        self.handling = histogram("grpc_server_handling_seconds", "Time to finish a call.", _RPC)
        self.stages = histogram("leaveout_stage_seconds", "Time in each stage of work.", ["stage"])
        self.lookups = counter("leaveout_cache_lookups", "Look-ups in each cache.", ["tier", "result"])
        self.redis_faults = counter("leaveout_redis_faults", "Redis faults that were worked around.", ["kind"])
        self.builds = counter("leaveout_builds", "Builds that computed gradients.")
        self.failed_builds = counter("leaveout_build_failures", "Builds that failed.")
        self.loaded_models = gauge("leaveout_loaded_models", "Versions on the device.")
        self.device_memory = gauge(
            "leaveout_device_memory_bytes", "Device memory: held by models, and the budget.", ["use"]
        )
        self.calls = gauge("leaveout_calls", "Calls in progress, and their limit.", ["state"])
        self.batch_calls = histogram("leaveout_batch_calls", "Calls answered together in one batch.", buckets=_CALLS)
        self.ranks = gauge("leaveout_ranks", "Processes that share each model.")
        self.redis_up = gauge("leaveout_redis_up", "1 if Redis answers.")
        self.disk_cache = gauge("leaveout_disk_cache_bytes", "What the cache holds on local disk.")
        self.store_bytes = gauge("leaveout_store_bytes", "The store's disk: free, and in all.", ["state"])
        for tier in ("device", "redis", "disk"):
            for result in ("hit", "miss"):
                self.lookups.labels(tier, result)
        for kind in ("unreachable", "refused", "incomplete"):
            self.redis_faults.labels(kind)
