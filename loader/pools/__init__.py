"""Gets requests answered, in this process or by Ray's workers."""
