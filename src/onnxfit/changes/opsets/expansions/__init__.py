"""Spells what an older opset cannot say with nodes that it can. New nodes are expanded in their turn."""
