"""Scoring an archive into an output that can be resumed, and choosing from it what to label."""
