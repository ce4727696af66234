"""The CPU compiler."""
