"""The public functions: `arrays` for images in memory, and `files` for images on disk."""
