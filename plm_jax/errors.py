"""The ways in which work stops with a message instead of a traceback."""


class UserError(Exception):
    """A mistake in a config, a command or an input file. The message says where it is and what to do."""


class TrainingError(Exception):
    """A run that started properly and cannot go on."""


class OutageError(TrainingError):
    """Another host of the job, or its bucket, stopped answering. Launching the job again is the remedy."""
