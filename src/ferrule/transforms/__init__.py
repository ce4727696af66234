"""Staging, derivatives, batching, custom derivatives and checkpointing."""
