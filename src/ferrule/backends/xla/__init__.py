"""The XLA back end: from a program to StableHLO text, and from that to a device."""
