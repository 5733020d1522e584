"""Rows as people have them, in CSV files and in requests, and their way to a network's input."""
