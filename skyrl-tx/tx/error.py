"""Errors whose message is all that a user needs to see."""


class TxError(Exception):
    status = 400  # over HTTP


class Unauthorized(TxError):
    status = 401


class NotFound(TxError):
    """The thing asked for does not exist. Also raised for another tenant's things, to hide that they exist."""

    status = 404


class Gone(TxError):
    status = 410


class TooLarge(TxError):
    status = 413


class Busy(TxError):
    status = 429
