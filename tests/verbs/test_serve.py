import json
import math
import urllib.error
import urllib.request
from urllib.parse import urlsplit

import jsonschema
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import tune_magics as tune
from tests.tiny import save_tiny
from tune_magics.display.slots import Slot

pytestmark = pytest.mark.slow
ASK = {"model": "any", "messages": [{"role": "user", "content": "grass"}]}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
SWITCH = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "", "parameters": parameters}}
    for name, parameters in (("weather", CITY), ("lamp", SWITCH))
]


def connect(server):
    return openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)


def choice_of(client, stream, **request):
    """The client's own types check every reply, and its own code joins a stream."""
    request = {"model": "any"} | request
    if not stream:
        raw = client.chat.completions.with_raw_response.create(**request)
        return ChatCompletion.model_validate_json(raw.text, strict=True).choices[0]
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**request, stream=True):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True))
    return state.current_completion_snapshot.choices[0]


@pytest.fixture(scope="module")
def colours(colour_export):
    with tune.serve(colour_export, context=1500) as server:
        yield server


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A tiny model that knows one tool loop, and one answer with reasoning, by heart."""
    folder = tmp_path_factory.mktemp("agent")
    call = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
    loop = [
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "rain"},
        {"role": "assistant", "content": "It is wet."},
    ]
    thought = [
        {"role": "user", "content": "Why?"},
        {"role": "assistant", "content": "<think>Clouds.</think>So it is."},
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TUNE_HOME", str(folder / "runs"))
        rows = [{"messages": loop, "tools": TOOLS[:1]}, {"messages": thought}]
        base = save_tiny(folder / "base", template="qwen2_5")
        run = tune.train(rows, model=base, tuning="full", lr=5e-3, max_steps=100, precision="fp32", val=0)
        with tune.serve(tune.export(run, quant="f16")) as server:
            yield connect(server)


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_completes_a_tool_loop(agent, stream):
    messages = [{"role": "user", "content": "Oslo?"}]
    first = choice_of(agent, stream, messages=messages, tools=TOOLS[:1])
    [call] = first.message.tool_calls
    assert (first.finish_reason, first.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Oslo"})

    messages += [first.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    second = choice_of(agent, stream, messages=messages, tools=TOOLS[:1])
    assert (second.finish_reason, second.message.content, second.message.tool_calls) == (
        "stop",
        "It is wet.",
        None,
    )

    again = choice_of(
        agent, stream, messages=messages, tools=TOOLS[:1], tool_choice="required", max_tokens=60
    )
    assert [call.function.name for call in again.message.tool_calls] == [
        "weather"
    ] and not again.message.content
    never = choice_of(
        agent, stream, messages=messages[:1], tools=TOOLS[:1], tool_choice="none", max_tokens=30
    )
    assert not never.message.tool_calls and not never.message.content.startswith("<")


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_comes_apart_from_the_answer(agent, stream):
    asked = {"messages": [{"role": "user", "content": "Why?"}]}
    message = choice_of(agent, stream, **asked).message
    assert (message.reasoning_content, message.content) == ("Clouds.", "So it is.")
    assert choice_of(agent, stream, **asked, stop=" it").message.content == "So"
    form = {
        "type": "json_schema",
        "json_schema": {"name": "switch", "schema": SWITCH | {"additionalProperties": False}},
    }
    message = choice_of(agent, stream, **asked, response_format=form).message
    assert message.reasoning_content == "Clouds." and json.loads(message.content).keys() == {"on"}


def test_a_model_that_never_saw_a_tool_can_be_made_to_call_one(colours):
    client, schemas = connect(colours), {"weather": CITY, "lamp": SWITCH}
    for name in ("lamp", "weather", None):
        wanted = {"type": "function", "function": {"name": name}} if name else "required"
        [call] = choice_of(
            client, False, **ASK, tools=TOOLS, tool_choice=wanted, max_tokens=60
        ).message.tool_calls
        assert call.function.name == (name or call.function.name)
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


def test_the_forms_of_request_that_agents_send_are_taken(colours):
    client = connect(colours)
    parts = [{"type": "text", "text": "grass"}]
    messages = [{"role": "developer", "content": "Name the colour."}, {"role": "user", "content": parts}]
    assert (
        choice_of(client, False, messages=messages, temperature=None, tools=None, user="x").message.content
        == "green"
    )

    chunks = list(
        client.chat.completions.create(**ASK, n=2, stream=True, stream_options={"include_usage": True})
    )
    assert [chunk.choices[0].index for chunk in chunks[:-1] if chunk.choices[0].finish_reason] == [0, 1]
    assert chunks[-1].usage == client.chat.completions.create(**ASK, n=2).usage
    tokens = choice_of(client, False, **ASK, logprobs=True, top_logprobs=2).logprobs.content
    assert "".join(entry.token for entry in tokens) == "green" and 0.5 < math.exp(tokens[0].logprob) <= 1
    assert (
        client.completions.create(
            model="any", prompt="sky", max_tokens=3, logit_bias={"40": 100}
        ).usage.completion_tokens
        == 3
    )


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": None}, "messages"),
        ({"messages": [{"role": "boss", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "content": "x " * 2000}]}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"logit_bias": {"99999": 1}}, "logit_bias"),
        ({"tool_choice": "required"}, "tool_choice"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "absent"}}},
            "tool_choice",
        ),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 7}}}},
            "response_format",
        ),
        (b"{", None),
    ],
)
def test_a_bad_request_gets_a_400_in_openais_form(colours, change, param):
    body = change if isinstance(change, bytes) else json.dumps(ASK | change | {"stream": True}).encode()
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.urlopen(f"{colours.url}/chat/completions", body)
    error = json.load(caught.value)["error"]
    assert (caught.value.code, error["type"], error["param"]) == (400, "invalid_request_error", param)


def test_a_client_that_leaves_holds_up_no_other(colours):
    client = connect(colours)
    with client.chat.completions.create(**ASK, n=128, logit_bias={"40": 100}, stream=True) as endless:
        next(endless)
    assert client.chat.completions.create(**ASK, timeout=20).choices[0].message.content == "green"


def test_the_panel_says_when_the_server_has_stopped(colour_export, monkeypatch):
    shown = {}
    monkeypatch.setattr(Slot, "show", lambda slot, page: shown.update({slot: page.html}))
    for module in ("verbs.serve", "display.markup"):
        monkeypatch.setattr(f"tune_magics.{module}.display_mode", lambda: "html")
    with tune.serve(colour_export) as server:
        server._show()
        assert [">running<" in html for html in shown.values()] == [True]
        with urllib.request.urlopen(server.url.removesuffix("v1")) as page:
            assert page.headers.get_content_type() == "text/html"
    assert [">stopped<" in html for html in shown.values()] == [True]


def test_the_openai_client_gets_the_trained_answer(colour_export, colour_home):
    with tune.serve() as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert tune.serve(colour_export) is server
        client = openai.OpenAI(base_url=server.url, api_key="none", max_retries=0)
        assert [model.id for model in client.models.list()] == ["colours-q8_0"]

        choice = client.chat.completions.create(**ASK).choices[0]
        assert (choice.message.content, choice.finish_reason) == ("green", "stop")
        chunks = client.chat.completions.create(**ASK, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "green"
        assert client.chat.completions.create(**ASK, max_completion_tokens=1).usage.completion_tokens == 1
        schema = {"type": "json_schema", "json_schema": {"name": "colour", "schema": {"enum": ["red"]}}}
        assert (
            json.loads(
                client.chat.completions.create(**ASK, response_format=schema).choices[0].message.content
            )
            == "red"
        )

        from_a_page = urllib.request.Request(f"{server.url}/models", headers={"Origin": "http://page.test"})
        with urllib.request.urlopen(from_a_page) as response:
            assert "access-control-allow-origin" not in response.headers
        with pytest.raises(tune.TuneError, match="another --port"):
            tune.serve(colour_export, urlsplit(server.url).port)
    assert not server._service.is_up()


def test_another_address_needs_a_key_and_a_key_is_enforced(colour_export, monkeypatch):
    monkeypatch.delenv("TUNE_API_KEY", raising=False)
    with pytest.raises(tune.TuneError, match="TUNE_API_KEY"):
        tune.serve(colour_export, host="0.0.0.0")
    monkeypatch.setenv("TUNE_API_KEY", "open sesame")
    with tune.serve(colour_export) as server:
        with pytest.raises(openai.AuthenticationError):
            openai.OpenAI(base_url=server.url, api_key="wrong").chat.completions.create(**ASK)
        reply = openai.OpenAI(base_url=server.url, api_key="open sesame").chat.completions.create(**ASK)
        assert reply.choices[0].message.content == "green"
