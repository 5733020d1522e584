"""From a bundle and a batch of inputs to answers, whatever the task."""
