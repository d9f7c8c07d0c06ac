"""Generated stubs of the leaveout.v1 API. Run `make stubs` after changing protos/."""
