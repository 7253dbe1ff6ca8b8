name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
      - run: .ci/run

  # The quick suite at both ends of the ranges in pyproject.toml. The job above has the pinned versions.
  versions:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        packages:
          - torch==2.11.0 transformers==5.17.0 safetensors==0.8.0
          - --upgrade torch transformers safetensors
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make setup
        env:
          PIP_NO_CACHE_DIR: "1" # two builds of torch nearly fill the runner's disk
      - run: .venv/bin/pip install --no-cache-dir ${{ matrix.packages }}
      - run: make test
