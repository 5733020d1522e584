"""The kinds of model that give classes to images, one in each file."""
