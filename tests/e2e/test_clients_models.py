"""The model vendors' SDKs, streaming from stand-ins that send the documented events."""

import json

import pytest

from tests.support.programs import wait_until
from tests.support.stage import TOKEN
from tests.support.upstream import chunked_head
from tests.support.wire import chunk

pytestmark = pytest.mark.slow

WORDS = ["One", "two", "three"]


def in_step(stage, opening, event_for, closing):
    """Each word is sent only once the client has shown the one before, so buffering would hang."""

    def answer(_request, wire):
        wire.send(chunked_head({"Content-Type": "text/event-stream"}) + chunk(opening.encode()))
        for word in WORDS:
            wire.send(chunk(event_for(word).encode()))
            wait_until((stage.work / word).exists, f"the client to get {word!r}")
        return chunk(closing.encode()) + chunk(b"")

    return answer


def test_the_openai_sdk(stage):
    def event(delta, finish_reason=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        fields = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 0, "model": "m"}
        return f"data: {json.dumps(fields | {'choices': [choice]})}\n\n"

    api = stage.site("openai.test", methods=["POST"], paths=["/v1/chat/completions"])
    api.answer = in_step(
        stage,
        event({"role": "assistant"}),
        lambda word: event({"content": word}),
        event({}, "stop") + "data: [DONE]\n\n",
    )
    stage.secret["env"] = "OPENAI_API_KEY"
    source = """
        import openai
        messages = [{"role": "user", "content": "Count"}]
        for event in openai.OpenAI().chat.completions.create(
            model="m", messages=messages, stream=True
        ):
            if word := event.choices[0].delta.content:
                open(word, "w").close()
                print(word)
        print(event.choices[0].finish_reason)
    """
    output = stage.python(source, env=[f"OPENAI_BASE_URL={api.url}/v1"])
    assert output.split() == [*WORDS, "stop"]
    assert [request["Authorization"] for request in api.requests] == [f"Bearer {TOKEN}"]


def test_the_anthropic_sdk(stage):
    def event(kind, **fields):
        return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"

    usage = {"input_tokens": 1, "output_tokens": 3}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m", "content": []}
    api = stage.site("anthropic.test", methods=["POST"], paths=["/v1/messages"])
    api.answer = in_step(
        stage,
        event("message_start", message=message | {"usage": usage})
        + event("content_block_start", index=0, content_block={"type": "text", "text": ""})
        + event("ping"),
        lambda word: event(
            "content_block_delta", index=0, delta={"type": "text_delta", "text": word}
        ),
        event("content_block_stop", index=0)
        + event("message_delta", delta={"stop_reason": "end_turn"}, usage=usage)
        + event("message_stop"),
    )
    # Which of the two carries the key depends on the SDK's version.
    stage.secret |= {"env": "ANTHROPIC_API_KEY", "headers": ["Authorization", "X-Api-Key"]}
    source = """
        import anthropic
        messages = [{"role": "user", "content": "Count"}]
        client = anthropic.Anthropic()
        with client.messages.stream(model="m", max_tokens=9, messages=messages) as stream:
            for word in stream.text_stream:
                open(word, "w").close()
                print(word)
            print(stream.get_final_message().stop_reason)
    """
    output = stage.python(source, env=[f"ANTHROPIC_BASE_URL={api.url}"])
    assert output.split() == [*WORDS, "end_turn"]
    [request] = api.requests
    assert (request["X-Api-Key"] or request["Authorization"]) in (TOKEN, f"Bearer {TOKEN}")
