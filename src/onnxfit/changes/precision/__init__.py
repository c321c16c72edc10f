"""Moves a model to narrower or wider element types: float16, float32 and int32."""
