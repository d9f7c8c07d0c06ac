"""Throughput and latency on the MLP, for one caller and for 32. Callers use the stubs, in a process of their own."""

import asyncio
import time

import grpc
import numpy as np

import tasks
from harness import data_folder, report, served
from leaveout import tensors
from leaveout.v1 import influence_service_pb2 as pb
from leaveout.v1.influence_service_pb2_grpc import InfluenceServiceStub

SECONDS = 10


def request_for(x: np.ndarray, y: np.ndarray) -> pb.ScoreInfluenceRequest:
    queries = {"inputs": {"input": tensors.encode(x)}, "targets": tensors.encode(y)}
    return pb.ScoreInfluenceRequest(model={"name": "mlp"}, queries=queries, packed=True)


async def latencies(address: str, requests: list[pb.ScoreInfluenceRequest], callers: int) -> list[float]:
    """Each caller asks again as soon as it has its answer."""
    found, end = [], time.perf_counter() + SECONDS

    async def call(stub: InfluenceServiceStub) -> None:
        while (start := time.perf_counter()) < end:
            (_,) = [reply async for reply in stub.ScoreInfluence(requests[len(found) % len(requests)])]
            found.append(time.perf_counter() - start)

    async with grpc.aio.insecure_channel(address) as channel:
        await asyncio.gather(*(call(InfluenceServiceStub(channel)) for _ in range(callers)))
    return found


def main() -> None:
    task = tasks.load("mlp", data_folder(__doc__).data)
    requests = [request_for(x[None].numpy(), y[None].numpy()) for x, y in zip(*task.queries, strict=True)]
    with served() as (client, _):
        client.register("mlp", task.trained(), task.train, loss=task.loss, l2=task.l2).scores(task.queries)
        rates = []
        for callers in (1, 4, 32):
            times = asyncio.run(latencies(client.address, requests, callers))
            p50, p99 = 1e3 * np.percentile(times, [50, 99])
            rates.append(len(times) / SECONDS)
            report(f"{callers} callers", f"{rates[-1]:.0f} queries a second; p50 {p50:.1f} ms, p99 {p99:.1f} ms")
    report("32 callers against one", f"{rates[-1] / rates[0]:.1f}×", "2×", rates[-1] >= 2 * rates[0])


if __name__ == "__main__":
    main()
