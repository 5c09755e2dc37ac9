"""The API process, which serves HTTP. It checks every request, queues it, and hands out the answer."""
