"""The server's Prometheus metrics. No label holds anything from a user's data."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)
_RPC = ("grpc_type", "grpc_service", "grpc_method")


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.started = Counter("grpc_server_started", "Calls started.", _RPC, registry=registry)
        self.handled = Counter("grpc_server_handled", "Calls finished.", (*_RPC, "grpc_code"), registry=registry)
        self.handling = Histogram(
            "grpc_server_handling_seconds",
            "Time to finish a call.",
            _RPC,
            buckets=_SECONDS,
            registry=registry,
        )
        self.stages = Histogram(
            "leaveout_stage_seconds",
            "Time in each stage of work.",
            ["stage"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.lookups = Counter(
            "leaveout_cache_lookups", "Look-ups in each cache.", ["tier", "result"], registry=registry
        )
        self.redis_faults = Counter(
            "leaveout_redis_faults", "Redis faults that were worked around.", ["kind"], registry=registry
        )
        self.builds = Counter("leaveout_builds", "Builds that computed gradients.", registry=registry)
        self.failed_builds = Counter("leaveout_build_failures", "Builds that failed.", registry=registry)
        self.loaded_models = Gauge("leaveout_loaded_models", "Versions on the device.", registry=registry)
        self.device_memory = Gauge(
            "leaveout_device_memory_bytes",
            "Device memory: held by models, and the budget.",
            ["use"],
            registry=registry,
        )
        self.calls = Gauge("leaveout_calls", "Calls in progress, and their limit.", ["state"], registry=registry)
        self.batch_calls = Histogram(
            "leaveout_batch_calls",
            "Calls answered together in one batch.",
            buckets=(1, 2, 4, 8, 16, 32, 64, 128),
            registry=registry,
        )
        self.ranks = Gauge("leaveout_ranks", "Processes that share each model.", registry=registry)
        self.redis_up = Gauge("leaveout_redis_up", "1 if Redis answers.", registry=registry)
        self.disk_cache = Gauge("leaveout_disk_cache_bytes", "What the cache holds on local disk.", registry=registry)
        self.store_bytes = Gauge(
            "leaveout_store_bytes", "The store's disk: free, and in all.", ["state"], registry=registry
        )
        for tier in ("device", "redis", "disk"):
            for result in ("hit", "miss"):
                self.lookups.labels(tier, result)
        for kind in ("unreachable", "refused", "incomplete"):
            self.redis_faults.labels(kind)
