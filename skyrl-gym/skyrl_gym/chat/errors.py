"""The error that refuses a request, in the form that OpenAI's clients read."""

from typing import Any

from pydantic import ValidationError

from skyrl_gym.error import Error


class ApiError(Error):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def invalid(cls, error: ValidationError) -> "ApiError":
        """Turns a pydantic validation error into an `ApiError` that names the field.

        A union gives several complaints. The most deeply nested one is used, since it says the most.
        """
        worst = max(error.errors(include_input=False), key=lambda one: len(one["loc"]))
        parts = [str(part)[:100] for part in worst["loc"] if "[" not in str(part)]
        param, problem = ".".join(parts), worst["msg"].removeprefix("Value error, ")
        return cls(f"{param}: {problem}" if param else problem, param=param or None)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
