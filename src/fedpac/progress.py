"""How a long job tells its user what it is doing."""

import sys


class Progress:
    """Keeps the notices for the result and shows only warnings. The terminal's subclass draws bars."""

    def __init__(self) -> None:
        self.notices: list[str] = []

    def stage(self, name: str) -> None:
        """A new part of the job begins."""

    def expect(self, steps: int) -> None:
        """The current stage has this many more trials or rounds to do. A search does not know, and never says."""

    def advance(self, steps: int) -> None:
        """This many are done."""

    def warn(self, text: str) -> None:
        """Something that the user should know now, even in a quiet job, and that is no part of the result."""
        print(f"Note: {text}", file=sys.stderr)

    def notice(self, text: str) -> None:
        """Something that the user should know now, and find again in the result."""
        self.notices.append(text)
