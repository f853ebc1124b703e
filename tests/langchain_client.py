"""LangChain against a server whose URL is the argument. It runs in the clients' environment."""

import operator
import sys
from functools import reduce
from typing import Literal

import httpx
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


class Weather(BaseModel):
    """Today's weather."""

    sky: Literal["clear", "cloudy"]
    is_warm: bool


@tool
def forecast(day: Literal["today", "tomorrow"]) -> str:
    """The weather on a day."""
    return f"It rains {day}."


client = httpx.Client(trust_env=False)
chat = ChatOpenAI(
    base_url=sys.argv[1], api_key="unused", model="tiny", temperature=0, max_tokens=99, http_client=client
)
for method in ("json_schema", "function_calling"):
    structured = chat.with_structured_output(Weather, method=method, strict=True)
    assert (
        isinstance(whole := structured.invoke("Hi"), Weather) and list(structured.stream("Hi"))[-1] == whole
    )

messages = [HumanMessage("Hi")]
bound = chat.bind_tools([forecast], tool_choice="forecast", strict=True)
(call,) = (answer := bound.invoke(messages)).tool_calls
(streamed,) = reduce(operator.add, bound.stream(messages)).tool_calls
assert (call["name"], call["args"]) == (streamed["name"], streamed["args"])
messages += [answer, forecast.invoke(call)]
free = chat.bind_tools([forecast])
assert free.invoke(messages).content == reduce(operator.add, free.stream(messages)).content != ""
