"""Process files as jobs: singly, in a local batch, or on a cluster."""
