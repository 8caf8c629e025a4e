"""Checks what needs real guests, through a daemon that has the template code-interpreter-v1."""

import os
import unittest
import urllib.error
import urllib.request

from e2b_code_interpreter import Sandbox

PATIENCE = 600
DRAW = "import numpy, random, ssl\n[random.random(), numpy.random.rand(), ssl.RAND_bytes(16).hex()]"


def run(box, code, **options):
    execution = box.run_code(code, timeout=PATIENCE, **options)
    assert execution.error is None, execution.error
    return execution


def draw(box, code=DRAW, **options):
    return run(box, code, **options).results[0].json


class Copies(unittest.TestCase):
    def create(self, **options):
        box = Sandbox.create(timeout=3600, request_timeout=PATIENCE, **options)
        self.addCleanup(box.kill)
        return box

    def fork(self, box):
        forks = box.fork(count=2, timeout=3600, request_timeout=PATIENCE)
        for fork in forks:
            self.addCleanup(fork.kill)
        return forks

    def assert_all_differ(self, *draws):
        for column in zip(*draws, strict=True):
            self.assertEqual(len(set(column)), len(draws), draws)

    def test_each_sandbox_has_its_own_variables_and_numbers(self):
        one, two = self.create(envs={"WHO": "one"}), self.create()
        first = run(one, DRAW)
        self.assertEqual(first.execution_count, 1)
        self.assert_all_differ(first.results[0].json, draw(two))
        code = "import os; [os.getenv('WHO'), os.getenv('E2B_SANDBOX_ID'), os.getcwd(), os.getuid()]"
        self.assertEqual(draw(one, code), ["one", one.sandbox_id, "/home/user", 0])
        self.assertEqual(draw(two, code), [None, two.sandbox_id, "/home/user", 0])

    def test_forks_differ_in_every_context_and_in_a_running_cell(self):
        box = self.create()
        context = box.create_code_context()
        run(box, "import numpy, random; free, chosen = numpy.random.default_rng(), random.Random(1)", context=context)
        more = DRAW + " + [free.random(), chosen.random()]"
        draw(box, more, context=context)

        # The cell draws as soon as it finds itself in a copy. In the parent, the client's leaving ends it.
        cell = """
import numpy, random, signal, socket, ssl, time
ssl.RAND_bytes(16)
home = socket.gethostname()
def drawn(): return [random.random(), numpy.random.rand(), ssl.RAND_bytes(16).hex()]
try:
    print(flush=True)
    while socket.gethostname() == home: time.sleep(0.05)
finally:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    at_once = drawn()
"""
        forks = []

        def fork_and_leave(_):
            forks.extend(self.fork(box))
            raise InterruptedError

        with self.assertRaises(InterruptedError):
            run(box, cell, on_stdout=fork_and_leave)
        self.assert_all_differ(*(draw(each, "at_once") for each in [box, *forks]))
        draws = [draw(each, more, context=context) for each in [box, *forks]]
        self.assertEqual(len({numbers.pop() for numbers in draws}), 1)
        self.assert_all_differ(*draws)

    def test_a_sandboxs_id_does_not_open_the_port(self):
        headers = {"E2b-Sandbox-Id": self.create().sandbox_id, "E2b-Sandbox-Port": "49999"}
        with self.assertRaises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(urllib.request.Request(os.environ["E2B_SANDBOX_URL"] + "/contexts", headers=headers))
        self.assertEqual(refusal.exception.code, 403)

    def test_a_context_outlives_running_out_of_memory(self):
        box = self.create()
        error = box.run_code("hoard = []\nwhile True: hoard.append(b'x' * (1 << 24))", timeout=PATIENCE).error
        self.assertIn("out of memory", error.value)
        self.assertEqual(run(box, "1 + 1").text, "2")


if __name__ == "__main__":
    unittest.main()
