name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { runner: ubuntu-22.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-22.04-arm, target: aarch64-unknown-linux-gnu }
          - { runner: macos-14, target: aarch64-apple-darwin }
          - { runner: windows-2022, target: x86_64-pc-windows-msvc }
    runs-on: ${{ matrix.runner }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Build the ChimeraX bundle
        if: matrix.target == 'x86_64-unknown-linux-gnu'
        run: pip wheel --no-deps --wheel-dir dist ./chimerax
      - uses: PyO3/maturin-action@v1
        with:
          args: --release --locked --out dist
          manylinux: "2_28"
          rust-toolchain: "1.95"
      - name: Run the demo from the wheel
        run: |
          pip install dist/crai_batch-*.whl
          crai-batch run manifests/demo.csv -o "$RUNNER_TEMP/wheel-results"
      - name: Build the program and run the demo
        env:
          CARGO_TARGET_DIR: ${{ runner.temp }}/target
          TARGET: ${{ matrix.target }}
        run: |
          rustup toolchain install 1.95 --profile minimal
          cargo +1.95 install --locked --path . --root program
          program/bin/crai-batch run manifests/demo.csv -o "$RUNNER_TEMP/program-results"
          tar -czf "dist/crai-batch-$TARGET.tar.gz" LICENSE -C program/bin .
      - name: Test the CPU kernels
        env:
          CARGO_TARGET_DIR: ${{ runner.temp }}/target
        if: runner.arch == 'ARM64'
        run: cargo +1.95 test --locked --lib nn::cpu
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: dist/

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-22.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Create a draft release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --draft --repo "$GITHUB_REPOSITORY"
