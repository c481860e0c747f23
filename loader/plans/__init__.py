"""Which records each step has. Integer arithmetic that knows nothing of Ray or files."""
