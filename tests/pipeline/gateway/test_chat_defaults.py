"""The chat template and the variables that the gateway's operator gives."""

from pipeline import Sampling
from pipeline.gateway.run_client import RunClient
from pipeline.protocol.samples import ChatOptions
from tests.support.processes import until
from tests.support.serving import serving, state
from workers.engine.stub import StubEngine
from workers.roles.generate import Generate


async def test_they_reach_chats_only_and_a_requests_variables_go_over_them(fake_url, run):
    async def has_worker():
        return (await state(fake_url, run))["workers"]

    options = ChatOptions(chat_template="{{ messages }}", chat_template_kwargs={"a": 1, "b": 1})
    client = RunClient(fake_url, run, max_jobs=9, chat_options=options)
    sampling = [Sampling(max_tokens=1)]
    async with serving(fake_url, run, Generate(StubEngine())), client.pipe, client.connection:
        await until(has_worker)
        messages = [{"role": "user", "content": "Hello"}]
        [chat] = await client.generate([messages], sampling, chat_template_kwargs={"b": 2})
        [text] = await client.generate(["Hello"], sampling)
    assert (chat.chat_template, chat.chat_template_kwargs) == ("{{ messages }}", {"a": 1, "b": 2})
    assert text.chat_options == ChatOptions()
