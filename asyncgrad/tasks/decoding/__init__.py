"""Continuous batching for Generator. All of it runs on the device's thread."""
