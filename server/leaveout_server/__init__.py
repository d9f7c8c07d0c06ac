"""The leaveout server. Imports point down: rpc, runtime, storage, analysis, index, curvature, graph."""
