"""What a generating route makes of a request."""

import abc
from collections.abc import Sequence

from trtstack.frontend.choices import Choices
from trtstack.llm import PreparedRequest
from trtstack.serve.transport.writer import Writer


class Reply(abc.ABC):
    """The prompts to run, and how to tell the client what they generate."""

    prompts: Sequence[PreparedRequest]

    @abc.abstractmethod
    async def write(self, choices: Choices, writer: Writer) -> None:
        """Raises the error that ended the choices. A stream that had begun has been told of it."""
