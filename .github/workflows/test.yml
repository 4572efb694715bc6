# The README's two commands, on each system that cnn is meant for.
name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  readme:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
      - run: python scripts/demo.py
      - run: python scripts/test.py
      - name: Check Apple's GPU, if the runner has one
        if: runner.os == 'macOS'
        run: |
          if .venv/bin/python -c "import torch; torch.ones(1, device='mps')"; then
            .venv/bin/python scripts/gpu_check.py --device mps --images 6000
          else
            echo "::notice::This runner has no usable MPS device, so gpu_check.py did not run."
          fi
