"""The denoising pipeline for one image, in bounded memory. The entry point is in `runner`."""
