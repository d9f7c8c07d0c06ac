"""The gRPC face: thin servicers and one interceptor."""
