"""All that touches record bytes, and the leaves shared with `loader`. Nothing here is public."""
