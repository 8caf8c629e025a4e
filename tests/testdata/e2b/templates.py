"""Builds a template with E2B's Python SDK, on the built-in root."""

import pathlib
import tempfile

from e2b import Sandbox, Template, wait_for_file
from e2b.exceptions import BuildException

context = pathlib.Path(tempfile.mkdtemp())
(context / "site").mkdir()
(context / "site/page.txt").write_text("first")
(context / "site/link.txt").symlink_to("page.txt")


def recipe():
    return (
        Template(file_context_path=context)
        .from_base_image()
        .copy("site/*", "site")
        .set_envs({"GREETING": "hello from $HOME"})
        .run_cmd('echo "$GREETING as $USER in $PWD: $(cat site/link.txt)" | tee built')
    )


def build(template, name):
    lines = []
    info = Template.build(template, name, cpu_count=1, memory_mb=128, on_build_logs=lambda entry: lines.append(entry.message))
    return info, lines


assert not Template.exists("web")
start = "cat /proc/sys/kernel/random/uuid >/tmp/draft; mv /tmp/draft /tmp/started; exec sleep 1000"
info, lines = build(recipe().set_start_cmd(start, wait_for_file("/tmp/started")), "web:v1")
assert "hello from /root as user in /home/user: first" in lines, lines
assert Template.exists("web")
assert Template.assign_tags("web:v1", "default").build_id == info.build_id
assert [tag.tag for tag in Template.get_tags("web")] == ["default", "v1"]
assert [t.template_id for t in Template.list().next_items()] == ["web"]
assert [b.build_id for b in Template.list_builds("web").next_items()] == [info.build_id]

seen = set()
for name in "web", "web:v1":
    with Sandbox.create(name) as box:
        out = box.commands.run("id -un; pwd; stat -c %U site/page.txt; readlink site/link.txt; echo $GREETING; pidof sleep | wc -w").stdout
        assert out.splitlines() == ["user", "/home/user", "user", "page.txt", "hello from /root", "1"], out
        seen.add(box.files.read("/tmp/started"))
assert len(seen) == 1, "each sandbox ran the start command"

lines = []
try:
    Template.build(recipe().run_cmd("whoami", user="nobody123"), "web", cpu_count=1, memory_mb=128, on_build_logs=lambda entry: lines.append(entry.message))
    raise AssertionError("the build succeeded")
except BuildException as failure:
    assert "invalid username: 'nobody123'" in str(failure), failure
assert [line for line in lines if line.endswith("CACHED")] == ["[1/4] CACHED", "[3/4] CACHED"], lines
assert Template.get_info("web").default_build.build_id == info.build_id
assert Template.delete("web") and not Template.exists("web")
