name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  run:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - name: Make room for the CUDA libraries of several environments
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last one becomes the default Python.
          python-version: |
            3.12
            3.11
      - run: .ci/run
        if: github.event_name == 'push' || github.event_name == 'pull_request'
      - run: .ci/versions
        if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
