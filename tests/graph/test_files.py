import errno
import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from support.models import assert_same_outputs, draw, fit, ops, parse, run

import onnxfit
from onnxfit import limits
from onnxfit.graph import save, tensors

LAYER = "g (float[2,32] x) => (float[2,48] y) { t = Transpose ($w)  p = MatMul (x, t)  y = Relu (p) }"


def layer():
    return parse(LAYER, w=(48, 32))


def external(path, location="weights.bin"):
    path.parent.mkdir(exist_ok=True)
    onnx.save(layer(), path, save_as_external_data=True, location=location)
    return path


def listing(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_external_weights_stay_lazy_and_follow_the_model_to_another_folder(tmp_path):
    result = onnxfit.optimize(external(tmp_path / "a" / "in.onnx"))
    assert all(map(tensors.is_on_disk, save.weights(result.ir_model).values()))
    result.save(tmp_path / "out.onnx")
    assert_same_outputs(layer(), result.model)
    (tmp_path / "a" / "weights.bin").unlink()
    np.testing.assert_array_equal(run(tmp_path / "out.onnx", draw(layer())), run(layer(), draw(layer())))


def test_the_output_may_be_the_input(tmp_path):
    path = external(tmp_path / "m.onnx", "m.onnx.data")
    unused = [onnxfit.optimize(path).save(path) for _ in range(2)]
    assert unused == [[tmp_path / "m.onnx.data"], []]
    assert len(listing(tmp_path)) == 3
    assert_same_outputs(layer(), onnx.load(path))


def test_the_inputs_data_file_is_never_overwritten_for_another_model(tmp_path):
    source = external(tmp_path / "original.onnx", "m.onnx.data")
    before, result = listing(tmp_path), onnxfit.optimize(source)
    result.save(tmp_path / "m.onnx")
    assert listing(tmp_path).items() > before.items()
    with pytest.raises(onnxfit.UsageError, match="input model's weights"):
        result.save(tmp_path / "m.onnx.data")


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
@pytest.mark.parametrize(("call", "nth"), [("fsync", 1), ("replace", 1), ("replace", 2)])
def test_a_failure_while_saving_leaves_everything_as_it_was(tmp_path, monkeypatch, failure, call, nth):
    path = external(tmp_path / "m.onnx", "m.onnx.data")
    before, result, real, calls = (
        listing(tmp_path),
        onnxfit.optimize(path, verify=False),
        getattr(os, call),
        [],
    )

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == nth:
            raise failure
        return real(*arguments)

    monkeypatch.setattr(os, call, failing)
    with pytest.raises((KeyboardInterrupt, onnxfit.UsageError)):
        result.save(path)
    assert listing(tmp_path) == before


def test_external_data_outside_the_folder_is_refused(tmp_path):
    path = external(tmp_path / "a" / "m.onnx")
    (tmp_path / "a" / "weights.bin").rename(tmp_path / "weights.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../weights.bin"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(onnxfit.ModelError, match="outside the model's folder"):
        onnxfit.load(path)


def test_text_is_read_and_written(tmp_path):
    (tmp_path / "in.ONNXTXT").write_text(
        "\ufeff" + onnx.printer.to_text(parse("g (float[2] x) => (float[2] y) { y = Add (x, $w) }", w=0.5))
    )
    onnxfit.optimize(tmp_path / "in.ONNXTXT").save(tmp_path / "out.onnxtxt")
    assert ops(onnx.parser.parse_model((tmp_path / "out.onnxtxt").read_text())) == ["Add"]


def test_arguments_are_never_changed_and_give_the_same_bytes():
    proto, loaded = layer(), ir.from_proto(layer())
    results = [onnxfit.optimize(source).model for source in (proto, loaded, proto)]
    assert (proto, ir.to_proto(loaded)) == (layer(), ir.to_proto(ir.from_proto(layer())))
    assert results[0] == results[1] == results[2]


def test_metadata_and_symbolic_dims_stay():
    model = parse("g (float[batch,3] x) => (float[rows,3] y) { a = Identity (x)  y = Relu (a) }")
    model.doc_string, model.producer_name = "what it does", "an exporter"
    model.metadata_props.add(key="labels", value="cat,dog")
    result = fit(model).model
    assert (result.doc_string, result.producer_name, result.metadata_props) == (
        model.doc_string,
        model.producer_name,
        model.metadata_props,
    )
    assert (result.graph.input, result.graph.output, result.opset_import) == (
        model.graph.input,
        model.graph.output,
        model.opset_import,
    )


def test_a_sparse_weight_stays_sparse():
    model = parse("g (float[400] x) => (float[400] y) { a = Identity (x)  y = Add (a, w) }")
    parts = onnx.numpy_helper.from_array(np.float32([5]), "w"), onnx.numpy_helper.from_array(np.int64([7]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(*parts, [400]))
    result = onnxfit.optimize(model)
    assert (result.model.graph.sparse_initializer, result.report.verification.status) == (
        model.graph.sparse_initializer,
        "verified",
    )


def test_weights_listed_as_inputs():
    model = parse("g (float[2,32] x, float[32,4] w) => (float[2,4] y) { y = MatMul (x, $w) }", w=(32, 4))
    result = onnxfit.optimize(model)
    assert [value.name for value in result.model.graph.input] == ["x"]
    assert "--keep-initializer-inputs" in result.report.notes[0]
    assert len(fit(model, keep_initializer_inputs=True).model.graph.input) == 2


def test_a_deep_chain_needs_no_recursion():
    nodes = [onnx.helper.make_node("Transpose" if i % 2 else "Sin", [f"t{i}"], [f"t{i + 1}"]) for i in range(3000)]
    model = parse("g (float[2,3] t0) => (float[2,3] t3000) { t3000 = Sin (t0) }")
    del model.graph.node[:]
    model.graph.node.extend(reversed(nodes))
    assert ops(onnxfit.optimize(model, verify=False)) == ["Sin"] * 1500


def test_limits_are_refused(monkeypatch):
    body = "n = Neg (x)"
    for depth in range(limits.MAX_NESTING + 1):
        inner = body.partition(" ")[0]
        body = f"r{depth} = If (c) <then_branch = t () => (float[1] {inner}) {{ {body} }}, else_branch = e () => (float[1] o) {{ o = Abs (x) }}>"
    with pytest.raises(onnxfit.ModelError, match="nests subgraphs"):
        onnxfit.load(parse(f"g (bool c, float[1] x) => (float[1] r{depth}) {{ {body} }}"))
    monkeypatch.setattr(limits, "MAX_NODES", 2)
    with pytest.raises(onnxfit.ModelError, match="limit of 2 nodes"):
        onnxfit.load(layer())


def hub_cache(tmp_path):
    """The model and its data are links into one folder of blobs."""
    external(tmp_path / "blobs" / "m.onnx")
    (tmp_path / "snapshot").mkdir()
    for name, blob in (("m.onnx", "3f9a"), ("weights.bin", "c41d")):
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / blob)
        (tmp_path / "snapshot" / name).symlink_to(f"../blobs/{blob}")
    return tmp_path / "snapshot" / "m.onnx"


@pytest.mark.parametrize("name", ["out.onnx", "m.onnx"])
def test_a_hubs_cache_is_read_and_its_blobs_are_never_changed(tmp_path, name):
    source = hub_cache(tmp_path)
    before = listing(tmp_path / "blobs")
    result = onnxfit.optimize(source)
    result.save(source.with_name(name))
    assert result.report.verification.status == "verified"
    assert_same_outputs(layer(), onnx.load(source.with_name(name)))
    assert listing(tmp_path / "blobs") == before


def test_data_that_links_to_a_third_folder_is_refused(tmp_path):
    source = hub_cache(tmp_path)
    (tmp_path / "blobs" / "c41d").rename(tmp_path / "elsewhere")
    (tmp_path / "blobs" / "c41d").symlink_to("../elsewhere")
    with pytest.raises(onnxfit.ModelError, match="outside the model's folder"):
        onnxfit.load(source)


@pytest.mark.parametrize("has_data_file", [False, True])
@pytest.mark.parametrize("target", ["real.onnx", "../real.onnx"])
def test_an_output_that_is_a_link_can_be_loaded_by_that_name(tmp_path, target, has_data_file):
    link = tmp_path / "out" / "link.onnx"
    link.parent.mkdir()
    link.symlink_to(target)
    onnxfit.optimize(external(tmp_path / "in" / "m.onnx") if has_data_file else layer(), verify=False).save(link)
    assert_same_outputs(layer(), onnx.load(link))
    assert link.is_symlink() or (has_data_file and target.startswith(".."))


def sparse_constant(output, number):
    parts = onnx.numpy_helper.from_array(np.float32([number])), onnx.numpy_helper.from_array(np.int64([7]))
    return onnx.helper.make_node("Constant", [], [output], sparse_value=onnx.helper.make_sparse_tensor(*parts, [400]))


def test_sparse_constants_of_one_name_in_two_branches_stay_apart_and_sparse():
    model = parse("""g (float[400] x, bool c) => (float[400] y) {
        y = If (c) <then_branch = a () => (float[400] p) { p = Add (x, k) },
                    else_branch = b () => (float[400] q) { q = Add (x, k) }> }""")
    for number, branch in enumerate(model.graph.node[0].attribute, 1):
        branch.g.node.insert(0, sparse_constant("k", number))
    assert ops(fit(model)).count("Constant") == 2


def test_a_sparse_constant_may_lie_in_a_function():
    model = parse("g (float[400] x) => (float[400] y) { y = local.Shift (x) }")
    body = [sparse_constant("s", 5), onnx.helper.make_node("Add", ["a", "s"], ["b"])]
    model.functions.append(onnx.helper.make_function("local", "Shift", ["a"], ["b"], body, model.opset_import))
    assert run(onnxfit.optimize(model, verify=False).model, {"x": np.zeros(400, np.float32)})[0][7] == 5


@pytest.mark.parametrize("name", ["ml_zipmap_ints", "ml_map_input"])
def test_map_types_come_back_as_they_were(name, tmp_path):
    path = Path(__file__).parents[1] / "whole" / "traps" / f"{name}.onnxtxt"
    original = onnx.parser.parse_model(path.read_text()).graph
    onnxfit.inspect(path)
    onnxfit.optimize(path).save(tmp_path / "out.onnx")
    saved = onnx.load(tmp_path / "out.onnx").graph
    assert (saved.input, saved.output) == (original.input, original.output)


def test_the_bodies_of_an_unknown_op_keep_their_signatures():
    body = "(int32[B,L] ids) => (float[B,1] logits) { logits = Cast <to = 1> (ids) }"
    model = parse(f"""g (int32[N,S] ids) => (float[N,S] logits) {{
        logits = vendor.Search (ids) <encoder = e {body}, decoder = d {body}> }}""")
    (search,) = onnxfit.optimize(model, verify=False).model.graph.node
    for before, after in zip(model.graph.node[0].attribute, search.attribute, strict=True):
        assert (after.g.input, after.g.output) == (before.g.input, before.g.output)
