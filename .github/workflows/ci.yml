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
