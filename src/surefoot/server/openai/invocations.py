"""/invocations, SageMaker's one route for a model."""

from surefoot.server.http.bodies import Body
from surefoot.server.http.encoding import Json
from surefoot.server.http.routes import Answer, Route
from surefoot.server.openai.chat import ChatBody, chat
from surefoot.server.openai.completions import CompletionBody, complete
from surefoot.server.service import Service


class InvocationBody(Body):
    """The body of a chat completion if it has `messages`, and otherwise that of a completion."""

    @classmethod
    def variant(cls, data: Json) -> type[Body]:
        return CompletionBody if data.get("messages") is None else ChatBody


async def invoke(service: Service, body: ChatBody | CompletionBody) -> Answer:
    """Answer a conversation, or continue a prompt."""
    return await (chat(service, body) if isinstance(body, ChatBody) else complete(service, body))


ROUTES = [Route(["POST"], ["/invocations"], invoke, InvocationBody)]
