"""Starting a service, from Python or from a config."""
