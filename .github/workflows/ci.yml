name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quality:
    runs-on: ubuntu-22.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: bash scripts/quality.sh

  tests:
    needs: quality
    runs-on: ubuntu-22.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        package: [skyrl-gym, skyrl-train, skyrl-agent, skyrl-tx]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: bash scripts/install-sandbox.sh
      - name: Test ${{ matrix.package }}
        working-directory: ${{ matrix.package }}
        run: |
          bash ../scripts/install.sh ${{ matrix.package }} dev
          .venv/bin/mypy
          .venv/bin/lint-imports
          .venv/bin/pytest

  integration:
    needs: tests
    runs-on: ubuntu-22.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: bash test.sh integration
