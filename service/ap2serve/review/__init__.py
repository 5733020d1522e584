"""The store of images that need a person, and what their labels say of a promise."""
