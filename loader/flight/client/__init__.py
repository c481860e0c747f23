"""The outside trainer's side. It imports no Ray."""
