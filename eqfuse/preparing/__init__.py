"""Getting a loaded model ready to lift: its shapes, functions and opset."""
