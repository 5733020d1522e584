"""Regression on tables: rows as people have them, in CSV files and in requests, and their answers."""
