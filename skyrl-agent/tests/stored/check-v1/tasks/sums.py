from skyrl_agent import Grade, Task


class Sums(Task):
    def grade(self, runtime, row, submission):
        right = int(submission or 0) == int(row.extras["answer"])
        return Grade(float(right), right, log=f"got {submission!r}")
