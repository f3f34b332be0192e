"""Errors meant for users."""


class HangscopeError(Exception):
    """Something the user can put right: `str(error)` is the cause, `remedy` what to do."""

    def __init__(self, cause: str, remedy: str | None = None) -> None:
        super().__init__(cause)
        self.remedy = remedy
