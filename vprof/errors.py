"""The one exception that vprof raises for bad input or usage."""


class VprofError(Exception):
    """Bad input or usage. The message gives the cause and what to do about it."""
