"""The error that remains in a result: per sample, and as a mean for the PSNR estimate."""
