"""Training of the noise estimation network: `make fit`."""
