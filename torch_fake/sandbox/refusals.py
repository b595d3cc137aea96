"""The errors with which a dry run refuses to reach outside itself."""

from torch_fake.engine.diagnostics.errors import FakeTensorError


class RefusedRequest(FakeTensorError):
    """Not an `OSError`, which HTTP clients would try again."""

    loses_work = False


class RefusedAccess(FakeTensorError, PermissionError):
    """Libraries that only look for a tool or a service take the second class to mean that it is not there."""

    loses_work = False
