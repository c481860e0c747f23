"""Pictures: what to do to them, planning that for many at once, decoding, and the cache of pixels."""
