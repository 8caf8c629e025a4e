# make run [CMD='...']   set up, build, and run a shell command in a sandbox
# make test              set up, build, and run the tests
# make test-full         those in their long forms, the slow ones, and every kind of emulated host
# make build             the relocatable tree in out/
#                        KERNEL=FILE takes a ready vmlinux, KERNEL_SOURCE=FILE a source tarball,
#                        and BUSYBOX=FILE a static BusyBox for the default root
# make binaries          the same, less the kernel and the default root
# make unit-test         the tests that need no root or KVM, with -race
# make emulate-test      the tests that start emulated hosts of their own
# make host-test         those that need root or KVM; PKG=./dir and RUN=regexp narrow them,
#                        and EMULATE='--cpu intel' chooses their host. docs/emulated-host.md
#                        has the other variables
# make fleet-test        the chart on a real control plane, with emulated hosts for nodes; RUN narrows it
# make software          the roots of the slow host tests, for running one with host-test
# make soak              the host tests, with many more rounds
# make fuzz              every fuzz target, for FUZZTIME each and JOBS at once
# make bench             the benchmarks; scripts/bench.sh takes their flags
# make bench-interpreter the code interpreter's, with a template made of the tests' image
# make dist              a tarball, a .deb and an OCI image in out/dist; MAINTAINER names their maker,
#                        and BUSYBOX_SOURCE=FILE the source of a BUSYBOX
# make lint, make clean

# These reach the scripts through the environment and unexpanded, so that neither
# make nor a shell reads anything into them.
text := CMD KERNEL KERNEL_SOURCE BUSYBOX BUSYBOX_SOURCE PKG RUN EMULATE FUZZTIME JOBS MAINTAINER
$(foreach name,$(text),$(eval override $(name) := $$(value $(name))))
export $(text)
MAKEOVERRIDES :=

.PHONY: build binaries kernel userland sdks fixtures software run test test-full unit-test emulate-test host-test fleet-test \
	soak fuzz bench bench-interpreter dist lint clean run-tools test-tools
.NOTPARALLEL:

build: binaries userland kernel

binaries userland fuzz lint:
	@scripts/$@.sh

kernel: binaries
	@scripts/kernel.sh

run-tools:
	@scripts/install-packages.sh run

test-tools:
	@scripts/install-packages.sh test
	@scripts/s3.sh

sdks: test-tools
	@scripts/sdks.sh
	@scripts/interpreter.sh

fixtures: sdks
	@scripts/fixtures.sh

software: test-tools
	@scripts/fixture-software.sh
	@scripts/fixture-interpreter.sh

run: run-tools build
	@scripts/run.sh

test: test-tools build fixtures
	@scripts/test.sh unit emulate host lives

test-full: test-tools build fixtures software
	@scripts/test.sh full unit emulate host hosts
	@scripts/dist.sh >/dev/null
	@scripts/fleet-test.sh

fleet-test: test-tools dist fixtures
	@scripts/fleet-test.sh

emulate-test: build

unit-test: sdks

unit-test emulate-test: test-tools
	@scripts/test.sh $(@:-test=)

host-test: test-tools build fixtures
	@scripts/host-test.sh

soak: test-tools build fixtures software
	@BULKHEAD_SOAK=1 scripts/host-test.sh

bench: run-tools build
	@scripts/bench.sh

bench-interpreter: test-tools build
	@scripts/fixture-interpreter.sh
	@scripts/bench-interpreter.sh

dist: run-tools build
	@scripts/dist.sh

clean:
	@scripts/clean.sh
