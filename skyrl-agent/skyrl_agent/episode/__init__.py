"""The interface through which an agent calls the model. It records every token and enforces every limit."""
