"""The exceptions and the warning of this module."""


class Error(Exception):
    """A run has failed. The text is the command's message, followed by its remedy."""


class InputError(Error, ValueError):
    """A scenario, a setting or a saved result is wrong, and nothing has run."""


class RunWarning(UserWarning):
    """The command has warned of something, or a run was not faithful."""
