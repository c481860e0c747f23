"""The endpoint, which runs sessions on a node for outside trainers."""
