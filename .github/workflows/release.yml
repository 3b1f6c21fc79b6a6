name: Release

on:
  push:
    tags: [bagfile-v*, granular-core-v*, granular-codecs-v*, matchbox-v*]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m pip install -c constraints.txt nox
      - run: nox -s "package(${GITHUB_REF_NAME%-v*})"
      - run: nox -s release -- "$GITHUB_REF_NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  publish:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes ./*
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
