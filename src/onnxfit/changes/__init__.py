"""The changes that a user asks for by name: batch, input size, opset and precision."""
