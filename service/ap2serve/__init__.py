"""Serving of image classifiers with their uncertainty. Never imports torch."""
