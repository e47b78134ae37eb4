"""The ways in which an engine fails. Which one is raised decides who is blamed."""


class EngineFault(Exception):
    """The engine did not answer as a working one does. Its samples are made again, and it is probed or restarted."""


class EngineUnusable(EngineFault):
    """A fault that a restart or a retry would not mend, such as a wrong setting."""


class Refusal(Exception):
    """The engine works, and turned the request down. `status` is that of HTTP."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
