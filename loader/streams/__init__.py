"""Streams: data that is never counted. docs/architecture.md says how they are read."""
