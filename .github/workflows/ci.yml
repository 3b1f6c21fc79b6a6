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

  sweeps:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install -c constraints.txt nox
      - run: nox -s sweeps

  bounds:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { session: oldest, python: "3.11" }
          - { session: newest, python: "3.x" }
    runs-on: ubuntu-latest
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install nox
      - run: nox -s ${{ matrix.session }}

  workflows:
    runs-on: ubuntu-latest
    env:
      REQUIRE_ACTIONLINT: "1"
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-go@v5
        with:
          go-version: stable
      - run: go install github.com/rhysd/actionlint/cmd/actionlint@v1.7.12
      - run: pipx run nox -s workflows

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
