"""Linear transforms: the steerable pyramid, and overlapped blocks."""
