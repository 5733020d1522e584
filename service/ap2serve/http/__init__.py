"""The HTTP server: `/predict`, the Open Inference Protocol, probes, metrics and the web page."""
