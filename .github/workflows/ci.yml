name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest]
        python: ["3.11", "3.12", "3.13"]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install -c constraints.txt nox
      - run: nox

  cuda:
    # Set the repository variable CUDA_RUNNER to the label of a runner that has a GPU.
    if: vars.CUDA_RUNNER != '' && github.event_name == 'push'
    runs-on: ${{ vars.CUDA_RUNNER }}
    env:
      REQUIRE_CUDA: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install -c constraints.txt nox
      - run: nox -s cuda
