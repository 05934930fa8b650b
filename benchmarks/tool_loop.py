"""Run a two-step tool loop against `taut serve` through each maker's own client. See docs/clients.md.

The second call needs the first one's result, and the answer needs the second's, so a model cannot guess its way.
"""

import argparse
import asyncio
import sys
import time
from collections.abc import Callable
from functools import partial

import agents
import anthropic
import ollama
import openai

INSTRUCTIONS = "Call a tool when you lack a fact. Once a result answers the question, say the answer in plain words."
QUESTION = "What is the balance of the customer named Ada? Find her id first."
CUSTOMER, BALANCE, MOST_TURNS, MOST_TOKENS = "C-4821", "317", 4, 100
calls: list[str] = []


# SmolLM3's template shows a result as a bare message from the user, so each result says where it comes from.
def find_customer(name: str) -> str:
    """Return the id of a customer.

    Args:
        name: The customer's name.
    """
    calls.append(f"find_customer({name})")
    return f"Result of find_customer: the id of {name} is {CUSTOMER}."


def get_balance(customer_id: str) -> str:
    """Return the balance of a customer.

    Args:
        customer_id: The id that find_customer returned.
    """
    calls.append(f"get_balance({customer_id})")
    found = f"the balance is {BALANCE} euros" if customer_id == CUSTOMER else "there is no such id"
    return f"Result of get_balance: {found}."


TOOLS = {tool.__name__: tool for tool in (find_customer, get_balance)}


def with_agents(url: str, model: str, *, streams: bool) -> str:
    async def run() -> str:
        async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", timeout=None) as client:
            settings = agents.ModelSettings(temperature=0, max_tokens=MOST_TOKENS, reasoning={"effort": "none"})
            agent = agents.Agent(
                name="Clerk",
                instructions=INSTRUCTIONS,
                tools=[*map(agents.function_tool, TOOLS.values())],
                model=agents.OpenAIResponsesModel(model, client),
                model_settings=settings,
            )
            if not streams:
                return str((await agents.Runner.run(agent, QUESTION, max_turns=MOST_TURNS)).final_output)
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=MOST_TURNS)
            async for _ in result.stream_events():
                pass
            return str(result.final_output)

    try:
        return asyncio.run(run())
    except agents.AgentsException as problem:
        return f"({type(problem).__name__})"


def with_anthropic(url: str, model: str) -> str:
    runner = anthropic.Anthropic(base_url=url, api_key="none", timeout=3600).beta.messages.tool_runner(
        model=model,
        max_tokens=MOST_TOKENS,
        system=INSTRUCTIONS,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[*map(anthropic.beta_tool, TOOLS.values())],
        max_iterations=MOST_TURNS,
        extra_body={"temperature": 0},
    )
    return "".join(block.text for block in runner.until_done().content if block.type == "text")


def with_ollama(url: str, model: str) -> str:
    client, options = ollama.Client(url), {"temperature": 0, "num_predict": MOST_TOKENS}
    messages: list = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": QUESTION}]
    for _ in range(MOST_TURNS):
        message = client.chat(model, messages, tools=[*TOOLS.values()], think=False, options=options).message
        if not message.tool_calls:
            return message.content or ""
        messages.append(message)
        for call in (call.function for call in message.tool_calls):
            messages.append({"role": "tool", "tool_name": call.name, "content": TOOLS[call.name](**call.arguments)})
    return ""


CLIENTS: dict[str, Callable[[str, str], str]] = {
    "agents": partial(with_agents, streams=False),
    "agents-streamed": partial(with_agents, streams=True),
    "anthropic": with_anthropic,
    "ollama": with_ollama,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the model's id on the server")
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="where `taut serve` is running")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=[*CLIENTS])
    options, failures = parser.parse_args(), 0
    agents.set_tracing_disabled(True)  # The SDK would send its traces to OpenAI.
    for name in options.clients:
        calls.clear()
        start, answer = time.perf_counter(), CLIENTS[name](options.url, options.model)
        passes = BALANCE in answer and calls[-1:] == [f"get_balance({CUSTOMER})"]
        failures += not passes
        verdict = f"{'passed' if passes else 'FAILED'} in {time.perf_counter() - start:.0f} s"
        print(f"{name}: {verdict}; {', '.join(calls)}; {answer!r}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
