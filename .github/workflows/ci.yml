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
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4
        with:
          path: ~/.cache/ccache
          key: ccache-${{ hashFiles('CMakeLists.txt', 'cmake/**', 'csrc/**') }}
          restore-keys: ccache-
      - run: bash .ci/run
        env:
          CCACHE_MAXSIZE: 300M

  desktop:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-15]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install --verbose ".[transformers]" pytest hypothesis safetensors ml_dtypes openai
      - run: python -m pytest "@tests/desktop.txt"

  cross:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends wine wine64
      - run: make cross-macos test-wine

  docker:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: docker build --tag taut .
      - run: docker run --rm --volume "$PWD/tests/golden:/golden:ro" taut run /golden/folder-v3 a --max-tokens 2
      - run: docker run --detach --publish 127.0.0.1:8000:8000 taut
      - run: curl --fail --retry 20 --retry-delay 1 --retry-all-errors http://127.0.0.1:8000/v1/models
