"""Pretrained bundles, laid out as `name/<version>/`."""
