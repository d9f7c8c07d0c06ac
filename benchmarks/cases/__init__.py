"""The models and rows that the benchmarks use. The peers' environment imports these too, so none imports leaveout."""
