"""A change to the process that can be undone."""

from collections.abc import Callable


class Change:
    """It is in force from the start, and until `undo` or the end of its `with` block."""

    def __init__(self, restore: Callable[[], None]) -> None:
        self._restore: Callable[[], None] | None = restore

    def undo(self) -> None:
        """Goes back to how things were before. A second call does nothing."""
        restore, self._restore = self._restore, None
        if restore is not None:
            restore()

    def __enter__(self) -> "Change":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()
