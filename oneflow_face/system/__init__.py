"""The host: what its kernel lets this process use."""
