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
  alone:
    name: ${{ matrix.package }} (Python ${{ matrix.versions.python }}, torch ${{ matrix.versions.torch }})
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        package: [dvm-fusion, inductor-npu, online-dispatch, mstx-patch]
        versions:
          - { python: "3.11", torch: "2.13.0" }
          - { python: "3.13", torch: "2.14.1" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.versions.python }}
      - run: make test-alone PACKAGE=${{ matrix.package }} TORCH=${{ matrix.versions.torch }}

  together:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint test-together test-tools

  macos:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # The other tests read /proc.
      - run: make test-alone PACKAGE=dvm-fusion ONLY="test_docs or test_matmul or test_convolution or test_attention or test_quantized_kernels or test_doctor"

  wheels:
    name: wheels (${{ matrix.machine }})
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { machine: x86_64, runner: ubuntu-24.04 }
          - { machine: aarch64, runner: ubuntu-24.04-arm }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make dist
      # A wheel needs the glibc that it was built on, so this one is built again on one as old as torch's.
      - name: Build dvm-fusion for manylinux_2_28
        run: |
          rm dist/dvm_fusion-*.whl
          pipx run cibuildwheel==4.4.0 --output-dir dist dist/dvm_fusion-*.tar.gz
      - run: make --assume-old=dist test-dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.machine }}
          path: dist/
          if-no-files-found: error
