"""The parts of a server that are tied to no transport."""
