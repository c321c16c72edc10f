PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest -q -n auto --dist loadgroup

export ORT_DISABLE_TELEMETRY ?= 1

.PHONY: demo test test-lowest lint exhaustive bench portable install-check

demo: .venv/.run
	mkdir -p build
	$(BIN)/python examples/make_model.py build/model.onnx --dynamic
	$(BIN)/onnxfit optimize build/model.onnx build/fitted.onnx --max-shape 1,1080,1920,3 \
		--memory-budget 96MiB --report build/report.html
	$(BIN)/onnxfit verify build/model.onnx build/fitted.onnx --input-shape 1,720,1280,3
	$(BIN)/onnxfit verify build/model.onnx build/fitted.onnx --input-shape 2,333,201,3

test: .venv/.dev
	$(PYTEST)

# The tests that take longest say the least about versions.
test-lowest: build/lowest/.ready
	build/lowest/bin/pytest -q -n auto --dist loadgroup --ignore tests/whole --ignore tests/splitting --ignore tests/render

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

exhaustive: .venv/.dev
	$(PYTEST) --exhaustive

bench: .venv/.run build/exporter/.ready
	$(INSTALL) -e '.[bench]'
	$(BIN)/python benchmarks/compare.py $(MODELS)
	$(BIN)/python benchmarks/speed.py $(MODELS)
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/streaming.py
	$(BIN)/python benchmarks/devices.py
	$(BIN)/python benchmarks/decoder.py
	$(BIN)/python benchmarks/quantized_decoder.py build/int4.onnx
	$(BIN)/python benchmarks/quantization.py resnet50 build/quantized

portable: .venv/.run build/runtimes/.ready build/exporter/.ready
	$(BIN)/python benchmarks/portable.py build/runtimes/bin/python $(MODELS)

install-check:
	$(PYTHON) tools/check_install.py $(PYTHONS)

.venv/.run: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) -e .
	touch $@

.venv/.dev: .venv/.run
	$(INSTALL) -e '.[dev]'
	$(INSTALL) -e '.[qnn]' || echo "onnxruntime-qnn has no build for this platform; its tests will be skipped"
	touch $@

# The floors of pyproject.toml.
build/lowest/.ready: pyproject.toml
	$(PYTHON) -m venv build/lowest
	build/lowest/bin/python -m pip install --quiet --disable-pip-version-check -e . \
		'onnx==1.18.*' 'onnxruntime==1.22.*' hypothesis networkx pillow pytest pytest-xdist
	touch $@

# An environment of its own, since the exporter needs older libraries than the benchmarks do.
build/exporter/.ready:
	$(PYTHON) -m venv build/exporter
	build/exporter/bin/python -m pip install --quiet optimum-onnx onnxruntime timm 'ml_dtypes!=0.7.0'
	touch $@

# Without their dependencies: OpenVINO's include a telemetry client, and pnnx's PyTorch.
build/runtimes/.ready:
	$(PYTHON) -m venv build/runtimes
	build/runtimes/bin/python -m pip install --quiet numpy onnxruntime
	build/runtimes/bin/python -m pip install --quiet --no-deps openvino opencv-python-headless ncnn pnnx tract
	touch $@
