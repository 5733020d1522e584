"""From a picture as people save it to the pixels that a model sees."""
