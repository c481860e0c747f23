"""Sound, decoded by soundfile and resampled by soxr."""
