"""Where a loader stands: how loops and resets move it, and how it is saved."""
