"""Serve OpenAI's embeddings and chat completions on 127.0.0.1. Needs fastapi and uvicorn.

    python scripts/openai_server.py --port 8000

There is no queue, lock or thread here: concurrent requests share the models' steps by themselves.
"""

import argparse
import asyncio
import base64
import json
import sys
import time
import uuid
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from typing import Annotated, Any, Literal

import uvicorn
from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, Field, model_validator

from asyncgrad import AsyncgradError, Completion, Embedder, Generator, InputError, OverloadedError, Stream

MAX_BODY = 16 << 20  # Bytes.
MAX_INPUTS = 2048  # As OpenAI allows.

api = APIRouter()


class Body(BaseModel, extra="forbid"):
    """An option that is not implemented is refused, so that no answer quietly ignores one."""

    model: str = ""  # Any name will do. The answer gives the real one.
    user: str | None = None

    @model_validator(mode="before")
    @classmethod
    def without_nulls(cls, body: Any) -> Any:
        """Some clients send null for every option that they leave unset."""
        return (
            {name: value for name, value in body.items() if value is not None}
            if isinstance(body, dict)
            else body
        )


class EmbeddingBody(Body):
    input: str | Annotated[list[str], Field(min_length=1, max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def plain(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class NamedSchema(BaseModel):
    definition: dict[str, Any] = Field({"type": "object"}, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema = NamedSchema.model_validate({})


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions | None = None
    # Clients often send these with the values that change nothing.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    frequency_penalty: float = Field(0, ge=0, le=0)
    presence_penalty: float = Field(0, ge=0, le=0)


@api.get("/health")
async def health(request: Request) -> dict[str, Any]:
    device = request.state.llm.device
    await device.synchronize()
    return {"device": device.info.name, "bytes_in_use": device.memory().in_use}


@api.get("/v1/models")
async def models(request: Request) -> dict[str, Any]:
    names = request.state.embedding_model, request.state.chat_model
    return {
        "object": "list",
        "data": [{"id": name, "object": "model", "created": 0, "owned_by": "local"} for name in names],
    }


@api.post("/v1/embeddings")
async def embeddings(body: EmbeddingBody, request: Request) -> Response:
    embedder: Embedder = request.state.embedder
    texts = [body.input] if isinstance(body.input, str) else body.input
    vectors = await while_connected(request, embedder.embed(texts, truncate=False))
    tokens = sum([await embedder.count_tokens(text) for text in texts])
    packed = body.encoding_format == "base64"
    data = [
        {
            "object": "embedding",
            "index": index,
            "embedding": base64.b64encode(vector.tobytes()).decode() if packed else vector.tolist(),
        }
        for index, vector in enumerate(vectors)
    ]
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return JSONResponse(
        {"object": "list", "data": data, "model": request.state.embedding_model, "usage": usage}
    )


@api.post("/v1/chat/completions")
async def chat(body: ChatBody, request: Request) -> Response:
    llm: Generator = request.state.llm
    messages, wanted = [message.plain() for message in body.messages], body.response_format
    options: dict[str, Any] = body.model_dump(include={"temperature", "top_p", "seed", "stop"})
    options["max_tokens"] = (
        body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    )
    options["json_schema"] = None if wanted.type == "text" else wanted.json_schema.definition
    head = {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "created": int(time.time()),
        "model": request.state.chat_model,
    }

    if body.stream:
        # Entering checks the request while a refusal can still be a 400. Dropping the stream ends it.
        stream = await llm.stream(messages, **options).__aenter__()
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return StreamingResponse(events(stream, head, with_usage), media_type="text/event-stream")

    done = await while_connected(request, llm.generate(messages, **options))
    message = {"role": "assistant", "content": done.text}
    choice = {"index": 0, "message": message, "finish_reason": done.finish_reason}
    return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": usage_of(done)})


async def events(stream: Stream, head: dict[str, Any], with_usage: bool) -> AsyncIterator[str]:
    """If the client goes away, this is cancelled, and the model stops working on its answer."""
    head = head | {"object": "chat.completion.chunk"}

    def chunk(delta: dict[str, str], finish_reason: str | None = None) -> str:
        return event(head | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})

    try:
        async with stream:
            yield chunk({"role": "assistant", "content": ""})
            async for piece in stream:
                yield chunk({"content": piece})
    except AsyncgradError as error:
        yield event({"error": {"message": str(error), "type": "server_error"}})
        return
    yield chunk({}, stream.result.finish_reason)
    if with_usage:
        yield event(head | {"choices": [], "usage": usage_of(stream.result)})
    yield "data: [DONE]\n\n"


def event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"


def usage_of(done: Completion) -> dict[str, int]:
    prompt, new = done.prompt_tokens, len(done.token_ids)
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


async def while_connected[T](request: Request, work: Awaitable[T]) -> T:
    """FastAPI lets a handler run on after its client has gone, so cancel the work ourselves."""
    result, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([result, gone], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise InputError("the client disconnected")
        return result.result()
    finally:
        result.cancel()
        gone.cancel()


async def refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}" for fault in error.errors()[:3])
        error = InputError("; ".join(faults))
    status, kind = 503, "server_error"
    if isinstance(error, InputError):
        status, kind = 400, "invalid_request_error"
    elif isinstance(error, OverloadedError):
        status, kind = 429, "rate_limit_error"
    message = str(error).removesuffix(", or pass truncate=True")  # A client has no such option.
    return Response(
        json.dumps({"error": {"message": message, "type": kind}}), status, None, "application/json"
    )


def create_app(embedding_model: str, chat_model: str, device: str = "auto") -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with (
            await Embedder.load(embedding_model, device=device, progress=sys.stderr.isatty()) as embedder,
            await Generator.load(chat_model, device=device, progress=sys.stderr.isatty()) as llm,
        ):
            yield {
                "embedder": embedder,
                "llm": llm,
                "embedding_model": embedding_model,
                "chat_model": chat_model,
            }

    app = FastAPI(
        lifespan=lifespan,
        max_body_size=MAX_BODY,
        exception_handlers={AsyncgradError: refuse, RequestValidationError: refuse},
    )
    # There are no API keys, so keep out web pages that point a name of their own at this machine.
    app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])
    app.include_router(api)
    return app


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--embedding-model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--chat-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--port", type=int, default=8000, help="0 picks a free one")
    args = parser.parse_args()
    uvicorn.run(
        create_app(args.embedding_model, args.chat_model, args.device), host="127.0.0.1", port=args.port
    )


if __name__ == "__main__":
    main()
