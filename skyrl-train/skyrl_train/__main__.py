"""`python -m skyrl_train`, which is `skyrl-train`."""

from skyrl_train.entrypoints.cli import app

if __name__ == "__main__":
    app(prog_name="skyrl-train")
