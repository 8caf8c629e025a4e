"""Uses the E2B back end of openai-agents as an agent's tools would, with no model."""

import asyncio
import io
from pathlib import Path

from agents import set_tracing_disabled
from agents.editor import ApplyPatchOperation
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions

PATIENCE = 600


async def main():
    set_tracing_disabled(True)
    client = E2BSandboxClient()
    timeouts = dict.fromkeys(["keepalive_s", "cleanup_s", "fast_op_s", "file_upload_s", "snapshot_tar_s"], PATIENCE)
    session = await client.create(options=E2BSandboxClientOptions("e2b", timeout=3600, envs={"WHO": "agent"}, timeouts=timeouts))
    async with session:
        await session.write(Path("greet.sh"), io.BytesIO(b'echo "helo $WHO"\n'))
        await session.apply_patch(ApplyPatchOperation("update_file", "greet.sh", '@@\n-echo "helo $WHO"\n+echo "hello $WHO"\n'))
        assert (await session.read(Path("greet.sh"))).read() == b'echo "hello $WHO"\n'
        result = await session.exec("sh greet.sh; pwd; exit 3")
        assert (result.stdout, result.exit_code) == (b"hello agent\n/workspace\n", 3), result
    await client.delete(session)


asyncio.run(main())
