"""Derivatives that users supply, for a function or for a primitive."""
