"""What a prompt leaves the model to write."""

from dataclasses import dataclass
from typing import Literal

from trtstack.conversation.conventions import END_THINK, THINK
from trtstack.conversation.tools import ToolUse


@dataclass(frozen=True, kw_only=True)
class Turn:
    # As the template left it. None: the model does not reason.
    reasoning: Literal["not begun", "open", "closed"] | None = None
    tools: ToolUse | None = None  # None: the answer holds no calls
    begun: str = ""  # the text of a message that is continued
    bound: bool = False  # the answer follows a grammar, so its spaces are its own

    @property
    def markers(self) -> list[str]:
        """The parser must see these, even where they are special tokens."""
        tags = [THINK, END_THINK] if self.reasoning else []
        return tags + (self.tools.convention.markers if self.tools else [])
