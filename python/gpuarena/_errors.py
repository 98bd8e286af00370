"""The package's exceptions."""


class Error(RuntimeError):
    """A call failed, and changed nothing. The message names the cause."""


class OutOfMemoryError(Error, MemoryError):
    """Memory ran out. The message has the pool's figures and its largest holders."""


class OptionError(Error, ValueError):
    """An option is unknown, or has a bad value."""


class TooLateError(Error):
    """`install` came after a framework had begun to allocate."""
