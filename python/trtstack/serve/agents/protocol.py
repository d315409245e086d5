"""What the requests of both protocols are made of."""

from typing import Annotated, Any, TypeAlias

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from trtstack.serve import settings
from trtstack.serve.openai.protocol import Model, ModelRequest, Word

# A client may add these, which mean what they do in a chat completion.
_FROM_CHAT = (
    *("top_k", "min_p", "seed", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "stop", "ignore_eos", "priority", "chat_template_kwargs"),
)

ToolName: TypeAlias = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
BY_TYPE = Field(discriminator="type")
FAIL_FAST = Field(fail_fast=True)
FEW_TOOLS = Field(max_length=settings.MAX_TOOLS, fail_fast=True)


class Typed(BaseModel):
    """One of a union that `type` tells apart. pydantic allows it none of `Model`'s validators."""

    model_config = Model.model_config


def by_default(kind: str) -> BeforeValidator:
    """The `type` of a union's member that has none."""

    def fill(value: Any) -> Any:
        return {"type": kind, **value} if isinstance(value, dict) else value

    return BeforeValidator(fill)


class AgentRequest(ModelRequest):
    TASK = "generate"
    model_config = ConfigDict(extra="allow")

    stream: bool | None = None
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_p: float | None = Field(default=None, ge=0, le=1)
    cache_salt: Word | None = None

    def chat_fields(self) -> dict[str, Any]:
        """Those that need no translation."""
        added = self.model_extra or {}
        fields = {name: added[name] for name in _FROM_CHAT if name in added}
        return fields | {name: getattr(self, name) for name in AgentRequest.model_fields}
