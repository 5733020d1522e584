"""A model as a graph of nodes: traced once, then run as AP1, as AP2 or by sampling."""
