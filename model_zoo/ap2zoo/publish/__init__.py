"""From a calibrated network to a checked bundle on disk."""
