"""The exception for users' errors."""


class InputError(ValueError):
    """Invalid input, usage or setup. The one-line message gives location, cause and remedy."""
