import json

import httpx2
import pytest

from shardgate.httpx import LLMTokens

TOKENS = LLMTokens(total="all", input="in", output="out", requests="calls")


def post(path="/v1/chat/completions", **body):
    return httpx2.Request("POST", f"http://upstream{path}", json=body)


def counts(amounts):
    assert amounts is None or amounts["all"] == min(amounts["in"] + amounts["out"], 10**15)
    return amounts and (amounts["in"], amounts["out"])


JSON = {"Content-Type": "application/json"}
IMAGE = {"url": "data:image/png;base64," + "A" * 10**6}


@pytest.mark.parametrize(
    ("request_", "expected"),
    [
        (post(prompt="word" * 100, max_tokens=50), (100, 50)),
        (post(prompt="\u8a9e" * 100, max_completion_tokens=50, n=3), (100, 150)),
        (post("/v1/responses", input="word", instructions="word"), (2, 1024)),
        (post("/v1/embeddings", input=[[1, 2, 3], [4]]), (4, 0)),
        (post(messages=[IMAGE], max_tokens=1), (1601, 1)),
        (post(messages=[{"data": "A" * 10**6}], max_tokens=1), (1601, 1)),
        (post(messages=[{"text": "A" * 10**6}], max_tokens=1), (250_001, 1)),
        (post(input=[{"result": "A" * 10**6}], max_tokens=1), (1602, 1)),
        (post(input=[{"encrypted_content": "A-_" * 10**5}], max_tokens=1), (1605, 1)),
        (post(prompt="", response_format={"a": "word" * 99}, max_tokens=1), (100, 1)),
        (post("/v1/responses", conversation="c"), (0, 1024)),
        (httpx2.Request("POST", "http://upstream", content='{"prompt": "word"}'), (1, 1024)),
        (httpx2.Request("POST", "http://upstream", content=iter([b"{}"]), headers=JSON), (0, 1024)),
        (post("/v1/chat/completions/batch", messages=[["word"]], max_tokens=5), (1, 5)),
        (post("/v1/audio/speech", input="word"), (1, 0)),
        (post(prompt="word", max_tokens=-5, n="many"), (1, 1024)),
        (post(prompt="word", max_tokens=10**30), (1, 10**15)),
        (post("/v1/messages/count_tokens", messages=["word"]), (0, 0)),
        (post("/v1/batches", input_file_id="f"), (0, 0)),
        (httpx2.Request("GET", "http://upstream/v1/models"), (0, 0)),
        (httpx2.Request("POST", "http://upstream/v1/files", files={"file": b"x"}), (0, 0)),
    ],
)
def test_an_estimate_is_the_prompt_s_length_and_the_longest_answer(request_, expected):
    estimate = TOKENS.estimate(request_)
    assert (counts(estimate), estimate["calls"]) == (expected, 1)


ASKED = post(prompt="word")
PASSED_ON = httpx2.Request("POST", "http://upstream/1/cancel", content=iter([b"{}"]), headers=JSON)


def reply(usage, request=None, status=200, fields=()):
    return httpx2.Response(status, json={"usage": usage, **dict(fields)}, request=request or ASKED)


def stream(*events):
    text = "".join(f"data: {json.dumps(event)}\r\n\r\n" for event in events)
    headers = {"Content-Type": "text/event-stream; charset=utf-8"}
    return httpx2.Response(200, headers=headers, text=text, request=ASKED)


USAGE = {"prompt_tokens": 3, "completion_tokens": 4}
STEPS = [USAGE | {"type": "compaction"}, USAGE | {"type": "message"}]


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (reply(USAGE), (3, 4)),
        (reply({"prompt_tokens": 3}, post("/v1/embeddings", input="word")), (3, 0)),
        (reply({"prompt_tokens": 3}), None),
        (reply(USAGE | {"completion_tokens": -4}), None),
        (reply(None), None),
        (reply(USAGE, post(unheard_of="word")), (3, 4)),
        (stream({"type": "image_generation.completed", "usage": USAGE}), (3, 4)),
        (reply(USAGE, httpx2.Request("POST", "http://upstream", files={"file": b"x"})), (3, 4)),
        (reply(USAGE | {"iterations": STEPS}), (6, 8)),
        (reply(USAGE, post("/v1/batches/1/cancel"), fields={"id": "1"}), (0, 0)),
        (reply(USAGE, post("/v1/chat/completions/1", metadata={}), fields={"id": "1"}), (0, 0)),
        (reply(USAGE, post("/v1/sessions/1", title="new"), fields={"id": "1"}), (0, 0)),
        (reply(USAGE, post("/v1/sessions/1/threads/2/archive"), fields={"id": "2"}), (0, 0)),
        (reply(USAGE, post("/v1/batches/a%2F1/cancel"), fields={"id": "a/1"}), (0, 0)),
        (reply(USAGE, PASSED_ON, fields={"id": "1"}), (0, 0)),
        (reply(None, post("/v1/runs/1/submit_tool_outputs"), fields={"id": "1"}), None),
        (reply(USAGE, post("/v1/rerank/"), fields={"id": ""}), (3, 4)),
        (reply(USAGE, post("/v1/sessions/1/turns"), fields={"id": "2"}), (3, 4)),
        (reply(USAGE, post("/v1/models/1", prompt="word"), fields={"id": "1"}), (3, 4)),
        (reply(USAGE, post("/v1/chat/completions/batch", messages=[])), (3, 4)),
        (reply(USAGE, fields={"status": "queued"}), None),
        (reply(USAGE, fields={"status": "incomplete"}), (3, 4)),
        (stream({"type": "response.created", "response": {"usage": USAGE}}), None),
        (reply(USAGE, status=500), None),
        (reply(USAGE, httpx2.Request("GET", "http://upstream/v1/responses/1")), None),
        (httpx2.Response(200, content=b"\xff[", request=ASKED), None),
        (stream({"choices": [{"delta": {"content": '"usage"'}}]}), None),
        (stream({"choices": [{"finish_reason": None}], "usage": USAGE}), None),
        (stream({"choices": [{"finish_reason": "stop"}], "usage": USAGE}), (3, 4)),
    ],
)
def test_only_a_call_s_own_final_usage_replaces_its_estimate(response, expected):
    assert counts(TOKENS.used(response)) == expected


def test_reads_of_anthropic_s_cache_can_be_left_out():
    usage = {"input_tokens": 1, "output_tokens": 2, "cache_read_input_tokens": 100}
    assert LLMTokens(total="t").used(reply(usage)) == {"t": 103}
    assert LLMTokens(total="t", count_cache_reads=False).used(reply(usage)) == {"t": 3}


@pytest.mark.parametrize("names", [{}, {"input": "t", "output": "t"}, {"total": "a b"}], ids=str)
def test_each_count_needs_a_name_of_its_own(names):
    with pytest.raises(ValueError, match="name"):
        LLMTokens(**names)
