"""The warnings of a protected optimizer, whose causes come back in step after step."""

import warnings


class WarnOnce:
    """Gives each message once."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def __call__(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(f"guarded.protect: {message}", RuntimeWarning, stacklevel=2)
