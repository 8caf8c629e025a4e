"""Drives the code interpreter with E2B's Python package, which is set up by the environment alone.

The same tests run against a bare server on loopback, and through a daemon against a guest.
"""

import base64
import json
import threading
import unittest

from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

PATIENCE = 600


def setUpModule():
    global box
    box = Sandbox.create(timeout=3600, request_timeout=PATIENCE)
    unittest.addModuleCleanup(box.kill)


def run(code, **options):
    options.setdefault("timeout", PATIENCE)
    return box.run_code(code, **options)


def value(code, **options):
    execution = run(code, **options)
    assert execution.error is None, execution.error.traceback
    return execution.text


def chart(code):
    execution = run("import matplotlib.pyplot as plt, pandas as pd\n" + code + "\nplt.show()")
    assert execution.error is None, execution.error.traceback
    assert base64.b64decode(execution.results[0].png).startswith(b"\x89PNG")
    return execution.results[0].chart


class Cells(unittest.TestCase):
    def test_state_and_counts_carry_on(self):
        first, second = run("x = 20"), run("x + 1")
        self.assertEqual((first.results, second.text), ([], "21"))
        self.assertEqual(second.execution_count, first.execution_count + 1)

    def test_output_keeps_its_stream_and_its_text(self):
        logs = run("import sys; print('a\\u2028\\r\\n\\0é😀'); print('b', file=sys.stderr)").logs
        self.assertEqual(("".join(logs.stdout), "".join(logs.stderr)), ("a\u2028\r\n\0é😀\n", "b\n"))
        self.assertEqual("".join(run("!echo from a shell").logs.stdout).strip(), "from a shell")

    def test_an_error_has_a_plain_traceback(self):
        error = run("def f(): 1 / 0\nf()").error
        self.assertEqual((error.name, error.value), ("ZeroDivisionError", "division by zero"))
        self.assertIn("def f()", error.traceback)
        self.assertNotIn("\x1b", error.traceback)
        self.assertEqual(run("(").error.name, "SyntaxError")
        self.assertEqual(run("input()").error.name, "StdinNotImplementedError")

    def test_variables_last_for_one_cell(self):
        value("import os; os.environ['KEPT'] = 'mine'")
        code = "[os.getenv('KEPT'), os.getenv('NEW')]"
        self.assertEqual(run(code, envs={"KEPT": "'\n\"", "NEW": ""}).results[0].json, ["'\n\"", ""])
        self.assertEqual(run(code).results[0].json, ["mine", None])

    def test_a_timeout_interrupts_and_keeps_the_state(self):
        value("import time; began = False")
        with self.assertRaises(TimeoutException):
            run("began = True; time.sleep(10000)", timeout=0.5)
        self.assertIn(value("began"), ["True", "False"])

    def test_output_streams_and_a_client_that_goes_interrupts(self):
        def leave(_):
            raise InterruptedError

        code = "import time\ntry: print('here', flush=True); time.sleep(10000)\nexcept KeyboardInterrupt: how = 'interrupted'"
        with self.assertRaises(InterruptedError):
            run(code, on_stdout=leave)
        self.assertEqual(value("how"), "interrupted")

    def test_await_works_at_the_top(self):
        self.assertEqual(value("import asyncio; await asyncio.sleep(0, 7)"), "7")


class Results(unittest.TestCase):
    def test_every_form_has_its_field(self):
        forms = {"text/html": "<b>", "text/markdown": "*", "image/svg+xml": "<svg/>", "application/json": {"a": 1}, "text/x-odd": "?"}
        result = run(f"from IPython.display import display; display({forms!r}, raw=True)").results[0]
        self.assertEqual((result.html, result.markdown, result.svg, result.json), ("<b>", "*", "<svg/>", {"a": 1}))
        self.assertEqual((result.extra, result.is_main_result), ({"text/x-odd": "?"}, False))
        self.assertEqual(value("'two\\nlines'"), "two\nlines")

    def test_a_table_has_its_data(self):
        result = run("""
import pandas as pd
pd.DataFrame({"n": [1, 2], "x": [0.1 + 0.2, None], 3: pd.to_datetime(["2024-05-06", None]), "s": pd.array(["a", None])})
""").results[0]
        self.assertEqual(result.data, {"n": [1, 2], "x": [0.1 + 0.2, None], "3": ["2024-05-06T00:00:00", None], "s": ["a", None]})
        self.assertIn("<table", result.html)

    def test_what_is_too_large_keeps_its_other_forms(self):
        table = run("import numpy, pandas; pandas.DataFrame(numpy.zeros((1_000_001, 1)))").results[0]
        self.assertEqual(table.formats(), ["text", "html"])
        self.assertEqual(run("loop = []; loop.append(loop); loop").results[0].formats(), ["text"])

    def test_an_image_is_shown_or_saved(self):
        results = run("from PIL import Image; image = Image.new('RGB', (2, 2)); image.show(); image.save('a.png')").results
        self.assertEqual([bool(result.png) for result in results], [True, True])

    def test_a_plot_of_a_table(self):
        found = chart("pd.DataFrame({'v': [3, 4]}, pd.date_range('2024-05-06', periods=2)).plot(title='T', ylabel='Mass (kg)')")
        self.assertEqual((found.type, found.title, found.y_unit, found.x_scale), ("line", "T", "kg", "datetime"))
        self.assertEqual(found.elements[0].label, "v")
        self.assertEqual(found.elements[0].points, [("2024-05-06T00:00:00", 3), ("2024-05-07T00:00:00", 4)])

    def test_each_kind_of_chart(self):
        bars, pie, boxes, dots = chart("""
_, (a, b, c, d) = plt.subplots(4)
a.barh(["p", "q"], [5, 6], label="g")
b.pie([3, 1], labels=["most", "rest"])
c.boxplot([[1, 2, 3, 4, 50]], tick_labels=["all"])
d.scatter(["u", "v"], [1, float("nan")]); d.axhline(0)
""").elements
        self.assertEqual([vars(bar) for bar in bars.elements], [{"label": "p", "value": 5, "group": "g"}, {"label": "q", "value": 6, "group": "g"}])
        self.assertEqual([(part.label, part.angle) for part in pie.elements], [("most", 270), ("rest", 90)])
        self.assertEqual(list(vars(boxes.elements[0]).values()), ["all", 1, 2, 3, 4, 4, [50]])
        self.assertEqual((dots.type, dots.x_scale, dots.elements[0].points[0]), ("scatter", "categorical", ("u", 1)))
        json.dumps(dots.to_dict(), allow_nan=False)


class Contexts(unittest.TestCase):
    def test_a_contexts_life(self):
        value("mine = 1")
        context = box.create_code_context(cwd="/usr")
        self.assertEqual(box.list_code_contexts()[-1], context)
        self.assertEqual(value("import os; kept = 1; os.getcwd()", context=context), "/usr")
        self.assertEqual(run("mine", context=context).error.name, "NameError")

        # A restart does not wait for a cell, which hears of it.
        restart = threading.Thread(target=box.restart_code_context, args=[context])
        cut = run("import time; print(flush=True); time.sleep(10000)", context=context, on_stdout=lambda _: restart.start())
        restart.join()
        self.assertIn("restarted", cut.error.value)
        afresh = run("kept", context=context)
        self.assertEqual((afresh.error.name, afresh.execution_count), ("NameError", 1))

        box.remove_code_context(context)
        self.assertNotIn(context, box.list_code_contexts())
        with self.assertRaises(NotFoundException):
            run("1", context=context)

    def test_what_cannot_be_had_is_named(self):
        with self.assertRaisesRegex(SandboxException, "no Jupyter kernel for 'cobol'"):
            run("1", language="cobol")
        with self.assertRaisesRegex(SandboxException, "'/nowhere' is not a folder"):
            box.create_code_context(cwd="/nowhere")


class Bash(unittest.TestCase):
    def test_state_variables_and_status(self):
        def output(code, **options):
            return "".join(run(code, language="Bash", **options).logs.stdout)

        self.assertEqual(output('n=5; echo "$GIVEN"', envs={"GIVEN": "a\t'$(b)'\nc"}), "a\t'$(b)'\nc\n")
        self.assertEqual(output('echo "$n ${GIVEN-unset}"'), "5 unset\n")
        self.assertEqual(run("(exit 3)", language="bash").error.value, "3")


class JavaScript(unittest.TestCase):
    def test_types_imports_and_variables(self):
        code = "import { EOL } from 'node:os'; const n: number = 1; await Promise.resolve(process.env.GIVEN + EOL)"
        self.assertEqual(value(code, language="ts", envs={"GIVEN": "a"}), "a\n")
        self.assertEqual(run("throw new TypeError()", language="ts").error.name, "TypeError")
        # Deno's kernel says that it is idle before it sends the result of about one cell in ten.
        for count in range(3, 33):
            execution = run("console.log(n); process.env.GIVEN ?? 'unset'", language="ts")
            self.assertEqual((execution.logs.stdout, execution.text, execution.execution_count), (["1\n"], "unset", count))


if __name__ == "__main__":
    unittest.main()
