import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import invariants
import pytest

from onnxfit.rewrite.editor import Editor
from onnxfit.runtime.compilers import Provider

# A check takes time in proportion to the model, so a long run of edits is checked ever more rarely.
EDITS_ALWAYS_CHECKED = 128


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="every ONNX operator case, and many more random graphs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    """A test of a newer opset is skipped on an older runtime."""
    try:
        return (yield)
    except Exception as error:  # the runtime's exceptions share no base class
        if "official support for domain ai.onnx is till opset" in str(error):
            pytest.skip("this ONNX Runtime does not have the opset")
        raise


@pytest.fixture(autouse=True)
def invariants_after_each_edit(monkeypatch):
    def checked(end_edit):
        def end_and_check(editor):
            result = end_edit(editor)
            if editor.commits <= EDITS_ALWAYS_CHECKED or editor.commits.bit_count() == 1:
                for fault in invariants.faults(editor.model):
                    pytest.fail(f"after an edit, {fault}")  # no Exception, so it is not taken for a pass's own
            return result

        return end_and_check

    monkeypatch.setattr(Editor, "finish", checked(Editor.finish))
    monkeypatch.setattr(Editor, "undo", checked(Editor.undo))


@pytest.fixture(autouse=True)
def no_compiler_unless_demanded(monkeypatch):
    """A compiler takes seconds to start, and results must not depend on whether one is installed."""
    monkeypatch.setattr(Provider, "is_at_hand", lambda _: False)
