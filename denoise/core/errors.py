"""The exception types that the library raises."""


class DenoiseError(ValueError):
    """Invalid input. The message is one line that names the offending value and the remedy."""


class UsageError(DenoiseError):
    """Options that are invalid regardless of the input image."""


class DenoiseWarning(UserWarning):
    """A result that may not be what the caller expects, such as one under a wrong stated noise."""
