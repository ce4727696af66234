"""Back ends, which turn a program into something that runs."""
