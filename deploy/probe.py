#!/usr/bin/env python3
"""The image's `leaveout-probe`: exits with 0 if the server at LEAVEOUT_HEALTH is serving."""

import os
import sys

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

address = os.environ.get("LEAVEOUT_HEALTH") or sys.exit("LEAVEOUT_HEALTH is not set")
with grpc.insecure_channel(address.replace("0.0.0.0:", "127.0.0.1:"), [("grpc.enable_http_proxy", 0)]) as channel:
    try:
        status = HealthStub(channel).Check(HealthCheckRequest(), timeout=3).status
    except grpc.RpcError as error:
        sys.exit(error.code().name)
sys.exit(0 if status == HealthCheckResponse.SERVING else "NOT_SERVING")
