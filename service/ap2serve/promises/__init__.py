"""What a model promises, and the rules that keep it: prediction sets, decisions and the estimate of accuracy."""
