"""The exceptions that distmono raises and the warning that it issues."""


class InputError(ValueError):
    """The caller's input is unusable. The message names the cause and, if known, the remedy."""


class ConvergenceWarning(RuntimeWarning):
    """A solve returned, but some system missed its tolerance."""


class StorageBusy(OSError):
    """An object store went on refusing requests. The input is not at fault."""


class RayTooSlow(TimeoutError):
    """A private Ray gave up on its own start. The input is not at fault."""
