# This workflow has not yet run on a public host. It needs a runner of your own with an NVIDIA card, its
# Vulkan driver and the CUDA toolkit, so pull requests do not start it.
name: GPU checks
on:
  push:
    branches: [main]
  workflow_dispatch:
permissions:
  contents: read
concurrency: gpu
jobs:
  checks:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 150
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - run: nvidia-smi # without a card the sessions would be skipped, not fail
      - run: ./dev conformance-cute conformance-triton conformance-cupy conformance-torch conformance-wgpu
      - run: ./dev gpu-tests in-torch fuzz sanitize
      - run: ./dev fuzz -- wgpu
      - run: ./dev ladders atlas compare compare-wgpu compare-cpu
      - run: ./dev asv -- continuous HEAD^ HEAD
