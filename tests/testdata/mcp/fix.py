"""Fixes a failing test by trying two edits in forks, over each transport, with no model."""

import asyncio
import os
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared._httpx_utils import create_mcp_http_client


async def fix(name, transport):
    async with transport as streams, ClientSession(streams[0], streams[1]) as session:
        await session.initialize()

        async def call(tool, **fields):
            result = await session.call_tool(tool, fields)
            return not result.is_error, result.content[0].text

        async def use(tool, **fields):
            worked, text = await call(tool, **fields)
            assert worked, text
            return text

        async def passes(sandbox):
            return (await call("run_command", sandbox=sandbox, dir="/work", command="python3 -BS test_add.py"))[0]

        box = await use("create_sandbox")
        await use("write_file", sandbox=box, path="/work/add.py", content="def add(a, b):\n    return a - b\n")
        await use("write_file", sandbox=box, path="/work/test_add.py", content="from add import add\nassert add(2, 3) == 5\n")
        assert not await passes(box)

        forks = (await use("fork_sandbox", sandbox=box, count=2)).split()
        for fork, edit in zip(forks, ["a * b", "a + b"], strict=True):
            await use("edit_file", sandbox=fork, path="/work/add.py", old_text="a - b", new_text=edit)
            if await passes(fork):
                print(f"{name}: {edit}")
        assert "a - b" in await use("read_file", sandbox=box, path="/work/add.py")
        assert (await use("run_code", sandbox=box, code="print(6 * 7)")).startswith("42\n")


async def main(url, key):
    await fix("stdio", stdio_client(StdioServerParameters(command="bulkhead", args=["mcp"], env=dict(os.environ))))
    async with create_mcp_http_client(headers={"Authorization": f"Bearer {key}"}) as http:
        await fix("http", streamable_http_client(url, http_client=http))


asyncio.run(main(*sys.argv[1:]))
