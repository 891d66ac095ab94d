"""The errors that users may want to catch."""


class FusionBackendError(RuntimeError):
    """The base of every error that the backend raises on purpose."""


class OptionError(FusionBackendError, ValueError):
    """An option, mode or environment variable is unknown or has a bad value."""


class StrictModeError(FusionBackendError):
    """Something fell back, or an executor failed, in strict mode."""
