"""Turns Jupyter's messages into the events that E2B's SDKs read."""

import contextlib
import json
import time
from typing import Any

Event = dict[str, Any]

# Our kernel adds these two forms to a result.
TABLE = "application/vnd.bulkhead.table+json"
CHART = "application/vnd.bulkhead.chart+json"

FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    TABLE: "data",
    CHART: "chart",
}


def output(stream: str, text: str) -> Event:
    return {"type": stream, "text": text, "timestamp": time.time_ns()}


def error(name: str, value: str, traceback: str) -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def result(forms: dict[str, Any], is_main: bool) -> Event:
    event: Event = {"type": "result", "is_main_result": is_main}
    for kind, value in forms.items():
        if kind in FIELDS:
            event[FIELDS[kind]] = value
        else:
            event.setdefault("extra", {})[kind] = value
    return event


def unquote(event: Event) -> None:
    if event["type"] == "result" and str(event.get("text")).startswith('"'):
        with contextlib.suppress(ValueError):
            event["text"] = json.loads(event["text"])


def translate(kind: str, content: dict[str, Any]) -> Event | None:
    match kind:
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content.get("execution_count")}
        case "stream":
            return output("stderr" if content.get("name") == "stderr" else "stdout", content.get("text", ""))
        case "execute_result" | "display_data" | "update_display_data" if content.get("data"):
            return result(content["data"], kind == "execute_result")
        case "error":
            return error(content.get("ename", ""), content.get("evalue", ""), "\n".join(content.get("traceback") or []))
    return None
