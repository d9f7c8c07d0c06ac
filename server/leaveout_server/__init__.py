"""The leaveout server. docs/architecture.md says what each folder does."""
