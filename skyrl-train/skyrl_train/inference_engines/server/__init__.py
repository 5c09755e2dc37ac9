"""The native engine behind HTTP."""
