"""Serving trainers outside the cluster, over Arrow Flight. docs/protocol.md describes what is sent."""
