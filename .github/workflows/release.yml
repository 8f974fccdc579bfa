# Builds and tests the wheels. For a version's tag, it attaches them to a draft release, which a maintainer publishes.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: cpu-x86_64, runner: ubuntu-24.04, config: pyproject.toml }
          - { name: cuda-x86_64, runner: ubuntu-24.04, config: .ci/cuda-wheels.toml }
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: pipx run cibuildwheel==4.4.0 --config-file ${{ matrix.config }} --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist/*.whl
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: wheels
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --verify-tag --notes "See CHANGELOG.md."
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
