"""The worker that runs requests, and the Ray actor around it."""
