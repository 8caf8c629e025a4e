"""Which kernel runs a language, and how to set its variables."""

import json
import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_core.paths import jupyter_path

from . import Refusal

# None unsets a variable.
Changes = dict[str, str | None]

ALIASES = {"py": "python", "python3": "python", "sh": "bash", "shell": "bash", "js": "javascript", "ts": "typescript"}
SHELL_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Language:
    name: str
    argv: list[str]
    env: dict[str, str] = field(default_factory=dict)
    interrupts_by_message: bool = False
    # Only this user can reach a Unix socket, but not every kernel can make one.
    transport: str = "tcp"
    # Whether it shows a string as a JSON literal. The SDKs expect the string itself.
    quotes_strings: bool = False
    # For a kernel whose output can come after it says that it is idle: a cell that publishes a
    # message of the type "flushed" behind that output.
    flush: str = ""
    # Returns a cell that changes variables, and may use the file that it is given.
    assign: Callable[[Changes, Path], str] | None = None
    # A cell that gives the kernel new random numbers, and the file whose change calls for it.
    reseed: str = ""
    generation: str = ""

    @property
    def is_ours(self) -> bool:
        """Our kernel takes variables along with a cell."""
        return self.name == "python"

    def check_variables(self, variables: dict[str, str]) -> None:
        if variables and not self.is_ours and not self.assign:
            raise Refusal(400, f"a cell in {self.name} cannot have variables of its own; set them on the sandbox")
        for name in variables:
            if self.name == "bash" and not SHELL_NAME.fullmatch(name):
                raise Refusal(400, f"bash cannot have a variable named {name[:40]!r}")


def assign_in_bash(changes: Changes, scratch: Path) -> str:
    # The kernel types a cell at a terminal, where a value's tab or line end would be a key.
    lines = [
        f"unset -v {name}" if value is None else f"export {name}={shlex.quote(value)}"
        for name, value in changes.items()
        if SHELL_NAME.fullmatch(name)
    ]
    scratch.write_bytes(os.fsencode("\n".join(lines)))
    return f". {shlex.quote(str(scratch))}"


def assign_in_javascript(changes: Changes, _: Path) -> str:
    return f"{json.dumps(list(changes.items()))}.forEach(([k, v]) => v === null ? Deno.env.delete(k) : Deno.env.set(k, v))"


def canonical(name: str | None) -> str:
    name = (name or "").strip().lower() or "python"
    return ALIASES.get(name, name)


def installed() -> Iterator[tuple[str, Language]]:
    """Yields the kernels that Jupyter would find, each after the name of its folder."""
    for top in jupyter_path("kernels"):
        for path in sorted(Path(top).glob("*/kernel.json")):
            try:
                spec = json.loads(path.read_bytes())
                argv = [word.replace("{resource_dir}", str(path.parent)) for word in spec["argv"]]
                by_message = spec.get("interrupt_mode") == "message"
                yield path.parent.name.lower(), Language(canonical(spec["language"]), argv, dict(spec.get("env", {})), by_message)
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
                print(f"{path} is passed over: {error!r}", file=sys.stderr)


def find(given: str | None, generation: str) -> Language:
    name = canonical(given)
    # With -P, a user's file named like a module cannot keep the kernel from starting.
    python = [sys.executable, "-P", "-m"]
    if name == "python":
        return Language(name, [*python, f"{__package__}.kernel", "{connection_file}", generation], transport="ipc")
    if name == "bash":
        argv = [*python, "bash_kernel", "-f", "{connection_file}"]
        return Language(name, argv, transport="ipc", assign=assign_in_bash, reseed="RANDOM=$SRANDOM", generation=generation)
    if name in ("javascript", "typescript"):
        argv = [os.path.join(sysconfig.get_path("scripts"), "deno"), "jupyter", "--kernel", "--conn", "{connection_file}"]
        env = {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1"}
        flush = 'void Deno.jupyter.broadcast("flushed", {})'
        return Language(name, argv, env, interrupts_by_message=True, quotes_strings=True, flush=flush, assign=assign_in_javascript)
    others = list(installed())
    for folder, language in others:
        if name in (folder, language.name) and not language.is_ours:
            return language
    known = ", ".join(sorted({"python", "bash", "javascript", "typescript", *(language.name for _, language in others)}))
    raise Refusal(400, f"no Jupyter kernel for {name[:40]!r} is installed; add one to the template, or use one of: {known}")
