"""Reading data sets. Nothing here needs torch."""
