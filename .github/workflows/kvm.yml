# Builds the packages, and runs the tests, the containment checks and the benchmarks on
# a hosted runner's KVM. That is real, but nested: a runner is itself a virtual machine.
#
# This workflow has passed actionlint. It has not run yet.
name: KVM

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
  kvm:
    runs-on: ubuntu-24.04
    timeout-minutes: 150
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version-file: go.mod
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/cache@v4
        with:
          path: ~/.cache/bulkhead/kernel/vmlinux-*
          key: kernel-${{ hashFiles('kernel-config/**') }}

      - name: Build and install the packages
        run: |
          make dist
          sudo apt-get install -y ./out/dist/bulkhead_*.deb
          mkdir reports
      # If this fails, the tests would pass on an emulated host and say nothing of KVM.
      - name: Doctor
        id: doctor
        run: sudo bulkhead doctor --json | tee reports/doctor.json
      - name: Tests
        run: make test
      - name: Verify
        if: ${{ !cancelled() && steps.doctor.outcome == 'success' }}
        run: sudo bulkhead verify --junit | tee reports/verify.xml
      - name: Benchmarks
        if: ${{ !cancelled() && steps.doctor.outcome == 'success' }}
        run: sudo bulkhead bench --json | tee reports/bench.json

      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports-and-packages
          path: |
            reports
            out/dist
