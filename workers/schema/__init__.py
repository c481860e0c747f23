"""Fields and schemas: inferring them from a sample, and making stored values fit them."""
