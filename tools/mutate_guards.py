"""Finds the preconditions of rewrites that no test would miss.

    python tools/mutate_guards.py [--silent] [--in TEXT] [arguments for pytest]

A guard is an `if` that ends in a `Declined`, or that returns a reason for one. Each side of an `or` is a guard of its
own. The tests run once, to learn which of them make which guard hold. Then each guard is switched off in turn, and
only its tests run again. A guard survives if none of them fails, or if it has none. The exit code is 1 if any does.
"""

import argparse
import ast
import os
import signal
import sys
import time
from collections import defaultdict
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

SOURCE = Path(__file__).resolve().parents[1] / "src" / "onnxfit"
REWRITE_TESTS = ["cleanup", "layout", "qdq", "rewrite", "speed", "targets", "transformers"]
# Without its guard a rewrite may never end. That counts as noticed.
SECONDS_FOR_A_TEST = 30
# The quickest tests of a guard run first, and the rest are left out after this time.
SECONDS_FOR_A_GUARD = 3


class Instrumenter(ast.NodeTransformer):
    """Rewrites the condition of each guard as `__guard__(name, condition)`."""

    def __init__(self, path, silent):
        self.place = path.relative_to(SOURCE).as_posix()
        self.silent = silent
        self.returns = ""
        self.guards = []

    def visit_FunctionDef(self, function):
        outer, self.returns = self.returns, ast.unparse(function.returns) if function.returns else ""
        self.generic_visit(function)
        self.returns = outer
        return function

    def visit_If(self, branch):
        self.generic_visit(branch)
        if any(map(self.declines, branch.body)):
            branch.test = self.watched(branch.test)
        return branch

    def declines(self, statement):
        if not isinstance(statement, ast.Return | ast.Expr):
            return False
        text = ast.unparse(statement)
        if text == "return None":
            return self.silent and self.returns == "Decision"
        gives_reason = "str" in self.returns.split(" | ") and text.startswith(("return '", 'return "', "return f'"))
        return "Declined(" in text or (gives_reason and " | " in self.returns)

    def watched(self, test):
        if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
            test.values = [self.watched(side) for side in test.values]
            return test
        self.guards.append(f"{self.place}:{test.lineno}: {ast.unparse(test)}")
        call = ast.Call(ast.Name("__guard__", ast.Load()), [ast.Constant(self.guards[-1]), test], [])
        return ast.copy_location(call, test)


class Mutator:
    """A pytest plugin, which takes over the loop over the tests."""

    def __init__(self, silent, only):
        self.guards = []
        self.code = {}
        self.tests = defaultdict(dict)  # by guard: the tests in which it held, as an ordered set
        self.running = None
        self.switched_off = None
        self.survivors = 0
        for path in sorted(SOURCE.rglob("*.py")):
            if "Declined" in (text := path.read_text(encoding="utf-8")):
                instrumenter = Instrumenter(path, silent)
                tree = ast.fix_missing_locations(instrumenter.visit(ast.parse(text)))
                self.code[str(path)] = compile(tree, str(path), "exec")
                self.guards += [guard for guard in instrumenter.guards if only in guard]

    def install(self):
        plain = SourceFileLoader.get_code
        SourceFileLoader.get_code = lambda loader, name: self.code.get(loader.path) or plain(loader, name)
        sys.modules["builtins"].__guard__ = self.guard
        sys.path.insert(0, str(SOURCE.parent))
        signal.signal(signal.SIGPROF, lambda *_: pytest.fail("the test does not end"))

    def guard(self, name, condition):
        if name == self.switched_off:
            return False
        if condition and self.switched_off is None:
            self.tests[name][self.running] = None
        return condition

    def passes(self, test):
        self.running = test
        signal.setitimer(signal.ITIMER_PROF, SECONDS_FOR_A_TEST)
        reports = runtestprotocol(test, log=False)
        signal.setitimer(signal.ITIMER_PROF, 0)
        return not any(report.failed for report in reports)

    def is_noticed(self, guard, tests):
        self.switched_off = guard
        deadline = time.process_time() + SECONDS_FOR_A_GUARD
        return any(not self.passes(test) for test in tests if time.process_time() < deadline)

    def pytest_runtestloop(self, session):
        seconds = {}
        for test in session.items:
            start = time.process_time()
            if self.passes(test):
                seconds[test] = time.process_time() - start
            else:
                print(f"fails as it is: {test.nodeid}")
        for guard in self.guards:
            tests = sorted((test for test in self.tests[guard] if test in seconds), key=seconds.get)
            if not self.is_noticed(guard, tests):
                self.survivors += 1
                print("unnoticed" if tests else "never holds", guard, flush=True)
        print(f"{self.survivors} of {len(self.guards)} guards survive")
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--silent", action="store_true", help="also the rules' `return None`, which gives no reason")
    parser.add_argument("--in", dest="only", default="", metavar="TEXT", help="only guards with this in their path")
    options, tests = parser.parse_known_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    mutator = Mutator(options.silent, options.only)
    mutator.install()
    arguments = ["-q", "--tb=no", *(tests or [f"tests/{name}" for name in REWRITE_TESTS])]
    return pytest.main(arguments, plugins=[mutator]) or int(mutator.survivors > 0)


if __name__ == "__main__":
    sys.exit(main())
