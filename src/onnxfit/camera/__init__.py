"""The forms that a device's pictures have, and how each stands to the tensor that a model was exported with."""
