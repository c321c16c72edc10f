"""Turns a command line that was written for onnxsim or onnxslim into the one to use. See docs/migrating.md."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

_MODEL_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext")
_OTHER_COMMANDS = frozenset({"optimize", "inspect", "verify", "split", "partition", "build", "run"})


@dataclass(frozen=True)
class _Flag:
    """`write` gives our words for the flag's values. `remark` is for one that has no counterpart, or needs none."""

    write: Callable[[list[str]], list[str]] = lambda _: []
    remark: str = ""
    takes_values: bool = True


def _shapes(given: list[str]) -> list[str]:
    return [word for shape in given for word in ("--input-shape", "=".join(shape.rsplit(":", 1)))]


def _tensors(flag: str) -> _Flag:
    return _Flag(lambda given: [flag, ",".join(name.removesuffix(":fp32").removesuffix(":fp16") for name in given)])


def _renamed(flag: str) -> _Flag:
    return _Flag(lambda given: [flag, *given])


def _switch(*words: str, remark: str = "") -> _Flag:
    return _Flag(lambda _: list(words), remark, takes_values=False)


_PASSES = _Flag(remark="has other names here: see 'onnxfit passes', and leave one out with --skip")
_ALWAYS = _switch(remark="is not needed")
_QUANTIZE = _switch("--precision", "int8", remark="also needs real inputs here: add --data FOLDER")
_FLAGS = {
    "--overwrite-input-shape": _Flag(_shapes),
    "--input-shapes": _Flag(_shapes),
    "--test-input-shape": _Flag(remark="is not needed: several sizes are tried, and --data gives real inputs"),
    "--model-check-inputs": _Flag(remark="becomes --data FILE.npz, with one array for each input"),
    "--input-data-path": _Flag(remark="becomes --data FILE.npz, with one array for each input"),
    "--unused-output": _Flag(remark="is turned around: name the outputs to keep with --outputs"),
    "--dtype": _Flag(lambda given: ["--precision", *(kind.replace("fp", "float") for kind in given)]),
    "--target-opset": _renamed("--opset"),
    "--check-rtol": _renamed("--rtol"),
    "--check-atol": _renamed("--atol"),
    "--skip-fuse-bn": _switch("--skip", "fold-affine"),
    "--skip-constant-folding": _switch("--skip", "fold-constants,fold-shapes"),
    "--no-constant-folding": _switch("--skip", "fold-constants,fold-shapes"),
    "--mutable-initializer": _switch("--keep-initializer-inputs"),
    "--custom-lib": _Flag(remark="has no counterpart: unknown ops pass through, and are checked with stand-ins"),
    **dict.fromkeys(("--skip-optimization", "--skip-optimizations", "--skip-fusion-patterns"), _PASSES),
    **dict.fromkeys(("--no-large-tensor", "--size-threshold"), _Flag(remark="is not needed: no fold grows the model")),
    **dict.fromkeys(("--model-check", "--include-subgraph", "--inline-functions", "--dynamic-input-shape"), _ALWAYS),
    **dict.fromkeys(("--skip-shape-inference", "--no-shape-infer", "--verbose"), _switch(remark="has no counterpart")),
    **dict.fromkeys(("--cuda", "--graph-diff", "--dump-to-disk"), _switch(remark="has no counterpart")),
    **dict.fromkeys(("--providers", "--external-data-threshold"), _Flag(remark="has no counterpart")),
    **dict.fromkeys(("--static-quantize", "--dynamic-quantize"), _QUANTIZE),
    "--save-as-external-data": _switch(remark="has no counterpart: weights go to a file if they came in one, or must"),
}
# Ours too, but the peers take several words after them.
_LISTS = {"--input-shape": _Flag(_shapes), "--inputs": _tensors("--inputs"), "--outputs": _tensors("--outputs")}


def advice(argv: Sequence[str]) -> str | None:
    """The message for a command line that is a peer's. None for any other."""
    words = [part for word in argv for part in _spelled(word)]
    has_command = words[:1] == ["optimize"]
    if not has_command and not (words and (_is_model(words[0]) or words[0].startswith("--"))):
        return None
    words = words[has_command:]
    is_peers = any(word in _FLAGS or word == "--inspect" for word in words) or _has_long_list(words)
    if not is_peers and (has_command or not any(map(_is_model, words)) or _OTHER_COMMANDS.intersection(words)):
        return None
    files: list[str] = []
    options: list[str] = []
    remarks = []
    while words:
        word = words.pop(0)
        flag = _FLAGS.get(word) or _LISTS.get(word)
        if not word.startswith("-"):
            # onnxsim takes the number of checks after the files.
            if not word.isdecimal():
                (files if _is_model(word) else options).append(word)
            continue
        given = _take_values(words) if flag is None or flag.takes_values else []
        options += [word, *given] if flag is None else flag.write(given)
        if flag is not None and flag.remark:
            remarks.append(f"{word} {flag.remark}.")
    if "--inspect" in options:
        command = ["inspect", *files[:1]]
    else:
        command = ["optimize", *files, *["IN.onnx", "OUT.onnx"][len(files) :], *options]
    return " ".join([*remarks, f"The command to use is: onnxfit {shlex.join(command)}"])


def _spelled(word: str) -> list[str]:
    """The peers also take underscores in a flag."""
    flag, equals, value = word.partition("=")
    flag = flag.replace("_", "-")
    if flag not in _FLAGS:
        return [word]
    return [flag, value] if equals else [flag]


def _is_model(word: str) -> bool:
    return word.lower().endswith(_MODEL_SUFFIXES) and not word.startswith("-")


def _take_values(words: list[str]) -> list[str]:
    taken = []
    while words and not words[0].startswith("--") and not _is_model(words[0]):
        taken.append(words.pop(0))
    return taken


def _has_long_list(words: list[str]) -> bool:
    """Only the suffix tells a file from one more item."""
    if sum(map(_is_model, words)) < 2:
        return False
    return any(word in _LISTS and len(_take_values(words[index + 1 :])) > 1 for index, word in enumerate(words))
