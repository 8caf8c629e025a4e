"""Drives a daemon with E2B's Python SDK, which is set up by the environment alone.

The daemon allows example.com and all below it, and its default template is Debian.
"""

import io
import os
import time
import unittest
import urllib.error
import urllib.request

import e2b
from e2b import Sandbox, SandboxQuery, SandboxState

PATIENCE = 300


def create(template=None, **options):
    options.setdefault("timeout", 3600)
    return Sandbox.create(template, request_timeout=PATIENCE, **options)


def sh(box, script, **options):
    """Runs a script with dash, which starts sooner than the SDK's login bash."""
    return box.commands.run(script, shell=["/bin/sh", "-c"], timeout=PATIENCE, **options)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)


def listed(**query):
    return [info.sandbox_id for info in Sandbox.list(SandboxQuery(**query)).next_items()]


class Suite(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.box = create(metadata={"suite": "python", "odd &=%": "a b+ü%41"}, envs={"GREETING": "hello"})
        cls.addClassCleanup(cls.box.kill)

    def create(self, template="small", **options):
        box = create(template, **options)
        self.addCleanup(box.kill)
        return box

    def test_info_and_connect(self):
        info = self.box.get_info()
        self.assertEqual((info.state, info.template_id, info.memory_mb), (SandboxState.RUNNING, "base", 256))
        self.assertEqual(info.metadata["odd &=%"], "a b+ü%41")
        self.assertTrue(self.box.is_running())
        again = Sandbox.connect(self.box.sandbox_id)
        self.assertEqual(sh(again, "echo $GREETING").stdout, "hello\n")
        self.assertEqual(again.get_info().end_at, info.end_at)
        with self.assertRaises(e2b.SandboxNotFoundException):
            Sandbox.connect("absent")
        with self.assertRaises(e2b.AuthenticationException):
            Sandbox.list(api_key="e2b_00").next_items()

    def test_list_pages_and_kill(self):
        boxes = [self.create(metadata={"page": "yes"}) for _ in range(3)]
        ids = [box.sandbox_id for box in boxes]
        pages = Sandbox.list(SandboxQuery(metadata={"page": "yes"}), limit=2)
        self.assertEqual([info.sandbox_id for info in pages.next_items()], [ids[2], ids[1]])
        self.assertTrue(boxes[1].kill())
        self.assertEqual([info.sandbox_id for info in pages.next_items()], [ids[0]])
        self.assertFalse(pages.has_next)
        self.assertEqual(listed(metadata={"odd &=%": "a b+ü%41"}), [self.box.sandbox_id])
        self.assertFalse(boxes[1].kill())
        self.assertFalse(boxes[1].is_running())
        with self.assertRaises(e2b.SandboxNotRunningException):
            sh(boxes[1], "true")

    def test_idempotent_create(self):
        first = self.create(idempotency_key="once")
        self.assertEqual(self.create(idempotency_key="once").sandbox_id, first.sandbox_id)
        with self.assertRaisesRegex(e2b.SandboxException, "different request"):
            self.create(idempotency_key="once", metadata={"other": "request"})

    def test_timeouts(self):
        box = self.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
        box.set_timeout(1)
        until(lambda: box.get_info().state == SandboxState.PAUSED)
        box.set_timeout(3600)
        self.assertEqual(box.commands.run("echo woken", timeout=PATIENCE).stdout, "woken\n")
        doomed = self.create(timeout=1)
        until(lambda: doomed.sandbox_id not in listed())

    def test_pause_fork_and_snapshot(self):
        box = self.create()
        box.files.write("/tmp/mark", "before")
        waiting = sh(box, "cat", background=True, stdin=True)
        waiting.disconnect()
        self.assertTrue(box.pause())
        self.assertFalse(box.pause())
        self.assertFalse(box.is_running())
        self.assertEqual(listed(state=[SandboxState.PAUSED]), [box.sandbox_id])
        box.connect()

        forks = box.fork(count=2)
        for fork in forks:
            self.addCleanup(fork.kill)
        forks[0].files.write("/tmp/mark", "changed")
        self.assertEqual([b.files.read("/tmp/mark") for b in (*forks, box)], ["changed", "before", "before"])
        carried = forks[1].commands.connect(waiting.pid, timeout=PATIENCE)
        carried.send_stdin("in the fork")
        carried.close_stdin()
        self.assertEqual(carried.wait().stdout, "in the fork")

        snapshot = box.create_snapshot(name="kept")
        self.assertEqual([s.snapshot_id for s in box.list_snapshots().next_items()], [snapshot.snapshot_id])
        self.assertEqual(self.create("kept").files.read("/tmp/mark"), "before")
        self.assertTrue(Sandbox.delete_snapshot(snapshot.snapshot_id))
        self.assertFalse(Sandbox.delete_snapshot(snapshot.snapshot_id))

    def test_network(self):
        def resolves(name):
            return sh(self.box, f"getent ahostsv4 {name} || true").stdout != ""

        self.assertTrue(resolves("a.example.com"))
        self.box.update_network({"allow_out": ["b.example.com"], "deny_out": [e2b.ALL_TRAFFIC]})
        self.assertEqual((resolves("a.example.com"), resolves("b.example.com")), (False, True))
        self.assertEqual(self.box.get_info().network["allow_out"], ["b.example.com"])
        with self.assertRaisesRegex(e2b.SandboxException, "beyond what the operator allows"):
            self.box.update_network({"allow_out": ["example.org"]})

    def test_metrics(self):
        last = self.box.get_metrics()[-1]
        self.assertTrue(0 < last.mem_used < last.mem_total <= 256 << 20)
        self.assertTrue(0 < last.cpu_used_pct <= 100 and last.disk_used < last.disk_total)

    def test_commands(self):
        result = self.box.commands.run("echo $0 $A; pwd; id -un >&2", envs={"A": "ü"}, cwd="/tmp", user="nobody", timeout=PATIENCE)
        self.assertEqual((result.stdout, result.stderr), ("/bin/bash ü\n/tmp\n", "nobody\n"))
        with self.assertRaises(e2b.CommandExitException) as failure:
            sh(self.box, "echo out; exit 3")
        self.assertEqual((failure.exception.exit_code, failure.exception.stdout), (3, "out\n"))
        with self.assertRaises(e2b.TimeoutException):
            self.box.commands.run("exec sleep 1001", timeout=2)
        until(lambda: all("exec sleep 1001" not in p.args for p in self.box.commands.list()))

    def test_background_commands(self):
        first = sh(self.box, "cat", background=True, stdin=True, envs={"A": "b"})
        second = self.box.commands.connect(first.pid, timeout=PATIENCE)
        self.assertEqual([p.envs for p in self.box.commands.list() if p.pid == first.pid], [{"A": "b"}])
        first.send_stdin("one ")
        self.box.commands.stream_input(first.pid, ["two ", b"three"])
        first.close_stdin()
        self.assertEqual([first.wait().stdout, second.wait().stdout], ["one two three"] * 2)

        sleeper = sh(self.box, "sleep 1000", background=True)
        self.assertTrue(sleeper.kill())
        with self.assertRaises(e2b.CommandExitException):
            sleeper.wait()
        self.assertFalse(sleeper.kill())

    def test_terminal(self):
        terminal = self.box.pty.create(e2b.PtySize(rows=24, cols=80), timeout=PATIENCE)
        self.box.pty.resize(terminal.pid, e2b.PtySize(rows=30, cols=100))
        self.box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        seen = []
        terminal.wait(on_pty=seen.append)
        self.assertIn(b"30 100\r\n", b"".join(seen))

    def test_files(self):
        files, data = self.box.files, os.urandom(200_000)
        self.assertEqual(files.write("work/a b/ü.txt", "text").path, "/home/user/work/a b/ü.txt")
        files.rename("work", "/work")
        files.write("/work/stream", io.BytesIO(data), gzip=True)
        files.write_files([{"path": "/work/d/1", "data": "1"}, {"path": "/work/d/2", "data": b""}], user="nobody")
        self.assertEqual(files.read("/work/a b/ü.txt"), "text")
        self.assertEqual(bytes(files.read("/work/stream", format="bytes")), data)
        self.assertEqual(b"".join(files.read("/work/stream", format="stream")), data)
        self.assertEqual([e.path for e in files.list("/work", depth=2)],
                         ["/work/a b", "/work/a b/ü.txt", "/work/d", "/work/d/1", "/work/d/2", "/work/stream"])
        info = files.get_info("/work/d/1")
        self.assertEqual((info.type, info.size, info.owner, info.permissions), (e2b.FileType.FILE, 1, "nobody", "-rw-r--r--"))
        link = files.get_info("/bin")
        self.assertEqual((link.type, link.symlink_target), (e2b.FileType.SYMLINK, "/usr/bin"))
        self.assertEqual((files.make_dir("~/x/y"), files.make_dir("/root/x/y")), (True, False))
        self.assertEqual(files.rename("/work/d", "/work/e/f").type, e2b.FileType.DIR)
        files.remove("/work/e")
        self.assertFalse(files.exists("/work/e"))
        with self.assertRaises(e2b.FileNotFoundException):
            files.read("/work/e/f/1")
        with self.assertRaises(e2b.InvalidArgumentException):
            files.read("/work")

    def test_account_and_variables(self):
        script = "echo $(id -un) $USER $LOGNAME $HOME $PWD $E2B_SANDBOX $E2B_SANDBOX_ID $E2B_TEMPLATE_ID ${PATH%%:*}"
        result = self.box.commands.run(script, user="user", envs={"PATH": "/opt/bin:/usr/bin"}, timeout=PATIENCE)
        self.assertEqual(result.stdout, f"user user user /home/user /home/user true {self.box.sandbox_id} base /opt/bin\n")
        self.assertEqual(self.box.files.get_info("/home/user").owner, "user")
        self.assertEqual(self.box.files.write("mine", "", user="root").path, "/root/mine")
        self.assertEqual(sh(self.box, "echo $USER $PWD").stdout, "root /home/user\n")
        self.assertEqual(sh(self.box, "echo $PWD", user="root").stdout, "/root\n")

    def test_output_lasts_until_the_pipes_close(self):
        # The child outlives its shell by more than the time that other commands' children get.
        self.assertEqual(sh(self.box, "(sleep 2; echo late) & echo early").stdout, "early\nlate\n")
        holder = sh(self.box, "sleep 1000 &", background=True)
        self.assertTrue(holder.kill())
        try:
            holder.wait()
        except e2b.CommandExitException:
            pass  # the shell had yet to exit
        self.assertNotIn(holder.pid, [p.pid for p in self.box.commands.list()])

    def test_writes_are_in_place(self):
        files, kinds = self.box.files, e2b.FilesystemEventType
        files.make_dir("/placed")
        watch = files.watch_dir("/placed")
        files.write("/placed/a", "the old content", metadata={"Stage": "old"})
        # The owner is set before the content, and the metadata after it.
        self.assertEqual([(e.name, e.type) for e in watch.get_new_events()], [("a", kind) for kind in (kinds.CREATE, kinds.CHMOD, kinds.WRITE, kinds.CHMOD)])
        watch.stop()
        self.assertEqual([e.metadata for e in files.list("/placed")], [{"stage": "old"}])
        sh(self.box, "cd /placed; ln a b; chmod 750 a; touch mounted; mount --bind a mounted")
        files.write("/placed/mounted", "new")
        info = files.get_info("/placed/b")
        self.assertEqual((files.read("/placed/b"), info.mode, info.metadata), ("new", 0o750, None))
        hosts = files.read("/etc/hosts") + "10.0.0.9 added\n"
        files.write("/etc/hosts", hosts)
        self.assertEqual(files.read("/etc/hosts"), hosts)
        with self.assertRaises(e2b.InvalidArgumentException):
            files.write("/dev/null", "")

    def test_pause_of_only_the_files(self):
        box, boot = self.create(), "/proc/sys/kernel/random/boot_id"
        box.files.write("mark", "kept", user="user")
        before = box.files.read(boot)
        self.assertTrue(box.pause(mode="filesystem", request_timeout=PATIENCE))
        box.connect(request_timeout=PATIENCE)
        self.assertEqual(box.files.read("/home/user/mark"), "kept")
        self.assertNotEqual(box.files.read(boot), before)
        waiting = sh(box, "sleep 1000", background=True)
        box.kill()
        with self.assertRaisesRegex(e2b.SandboxException, "killed or reached its end of life"):
            waiting.wait()

    def test_signed_urls(self):
        self.box.files.write("/tmp/signed", "content")
        url = self.box.download_url("/tmp/signed", use_signature_expiration=3600)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        self.assertEqual(direct.open(url).read(), b"content")
        for wrong in (url.replace("signed", "other"), self.box.download_url("/tmp/signed", use_signature_expiration=-10)):
            with self.assertRaisesRegex(urllib.error.HTTPError, "401"):
                direct.open(wrong)

    def test_watch(self):
        self.box.files.make_dir("/watched/below")
        watch = self.box.files.watch_dir("/watched", recursive=True)
        sh(self.box, "echo x >/watched/below/new")
        seen = []
        until(lambda: seen.extend((e.name, e.type) for e in watch.get_new_events()) or len(seen) >= 2)
        self.assertEqual(seen[:2], [("below/new", e2b.FilesystemEventType.CREATE), ("below/new", e2b.FilesystemEventType.WRITE)])
        watch.stop()

    def test_unsupported_options_are_refused_by_name(self):
        for name, call in {
            "egressProxy": lambda: create(network={"egress_proxy": {"address": "proxy.example.com:1080"}}),
            "rules": lambda: self.box.update_network({"rules": {"example.com": [{}]}}),
            "memory": lambda: self.box.create_snapshot(mode="filesystem"),
        }.items():
            with self.subTest(name), self.assertRaisesRegex(e2b.SandboxException, f'"{name}".* is not supported'):
                call()


unittest.main(verbosity=2)
