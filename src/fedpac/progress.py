"""How a long job tells its user what it is doing."""


class Progress:
    """Keeps the notices for the result and shows nothing. The terminal's subclass draws bars."""

    def __init__(self) -> None:
        self.notices: list[str] = []

    def stage(self, name: str) -> None:
        """A new part of the job begins."""

    def expect(self, chunks: int) -> None:
        """The current stage has this many more chunks to do."""

    def advance(self) -> None:
        """One chunk is done."""

    def notice(self, text: str) -> None:
        """Something that the user should know now, and find again in the result."""
        self.notices.append(text)
