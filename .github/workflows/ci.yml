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
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The package check installs from this clone.
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          # OneFlow and the lowest dependencies need 3.10. The last version is the default.
          python-version: |
            3.10
            3.11
      - name: Make room for four environments with CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
      - name: Run every check
        # The tests of ssh and Slurm need root for their network namespaces.
        run: sudo env "PATH=$PATH" PIP_NO_CACHE_DIR=1 .ci/run
