"""The error that the command line shows as one line, without a traceback."""


class UserError(ValueError):
    """A mistake in the user's input. The message names the file or setting, the cause and the fix."""
