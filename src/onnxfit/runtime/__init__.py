"""Running models, always in a child process. This is the only package that imports onnxruntime.

`session`, `serve`, `providers`, `qnn_htp` and `webgpu` run in the child, and the rest of onnxfit never imports them.
"""
