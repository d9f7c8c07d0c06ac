"""Throughput and latency on the MLP, for 1, 4 and 32 callers. They use the stubs, and share a process."""

import asyncio
import time

import grpc
import numpy as np

from cases.recipes import fashion_mlp
from harness import options, report, served
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceStub


def request_for(x: np.ndarray, y: int) -> pb.ScoreInfluenceRequest:
    queries = {"inputs": {"input": {"dtype": "D_TYPE_FLOAT32", "packed": x.tobytes()}}, "targets": {"integers": [y]}}
    return pb.ScoreInfluenceRequest(model={"name": "mlp"}, queries=queries, packed=True)


async def latencies(
    address: str, requests: list[pb.ScoreInfluenceRequest], callers: int, seconds: float
) -> list[float]:
    """Each caller asks again as soon as it has its answer."""
    found, end = [], time.perf_counter() + seconds

    async def call(stub: InfluenceServiceStub) -> None:
        while (start := time.perf_counter()) < end:
            (_,) = [reply async for reply in stub.ScoreInfluence(requests[len(found) % len(requests)])]
            found.append(time.perf_counter() - start)

    async with grpc.aio.insecure_channel(address) as channel:
        await asyncio.gather(*(call(InfluenceServiceStub(channel)) for _ in range(callers)))
    return found


def main() -> None:
    arguments = options(__doc__, seconds={"type": float, "default": 10})
    case = fashion_mlp(arguments.data).trained()
    requests = [request_for(x.numpy(), int(y)) for x, y in zip(*case.queries, strict=True)]
    with served() as (client, _):
        client.register("mlp", case.module, case.train, **case.options).scores(case.queries)
        for callers in (1, 4, 32):
            times = asyncio.run(latencies(client.address, requests, callers, arguments.seconds))
            (p50, p99), rate = 1e3 * np.percentile(times, [50, 99]), len(times) / arguments.seconds
            report(f"{callers} callers", f"{rate:.0f} queries a second; p50 {p50:.1f} ms, p99 {p99:.1f} ms")


if __name__ == "__main__":
    main()
