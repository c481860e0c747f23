"""Who runs the workers: a named service, local mode's unnamed one, or a trainer on the user's cluster."""
