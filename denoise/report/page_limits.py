"""The size limits of the HTML report, and each file's share of them."""

MAX_PAGE_BYTES = 29_500_000
MAX_PREVIEW_BYTES = 4_900_000  # of one file; under 5 MB with the page's text, style and script
MIN_PREVIEW_BYTES = 30_000  # less would show too few pixels, so some files get no pictures instead
_TEXT_BYTES = 6_000  # a generous estimate for one file's table row, notes and noise curve


def compute_preview_bytes(file_count: int) -> int:
    """Return the bytes that the pictures of each of `file_count` files may take in the page."""
    share = MAX_PAGE_BYTES // max(file_count, 1) * 99 // 100 - _TEXT_BYTES
    return min(max(share, MIN_PREVIEW_BYTES), MAX_PREVIEW_BYTES)
