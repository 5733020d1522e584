"""Training with analytic dropout."""
