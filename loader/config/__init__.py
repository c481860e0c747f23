"""Reads YAML files whose keys are the constructors' arguments."""
