"""Generated scenes and simulated noise, for training and testing the noise estimation network."""
