"""The errors that concern backends. Bad arguments raise the built-in TypeError and ValueError."""


class Error(RuntimeError):
    """A backend could not do what was asked."""

    __module__ = "geru"


class Unsupported(Error):
    """The backend works, but not on this call. The message gives the reason."""

    __module__ = "geru"


class BackendUnavailable(Error):
    """The backend cannot run on this machine. The message gives the remedy."""

    __module__ = "geru"
