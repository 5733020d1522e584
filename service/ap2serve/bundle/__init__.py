"""What a bundle holds and how it is read. All of it is a promise to bundles already written."""
