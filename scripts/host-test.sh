#!/bin/bash
# Runs the tests behind the build tag "host" as root, on what is already in out/.
#
#   PKG=./dir   only these packages      HOSTS=N   how many emulated hosts at once
#   RUN=regexp  only these tests         V=1       show passing tests' output too
#   MEMORY=4G   each emulated host's memory
#   EMULATE='--cpu intel'   flags for bulkhead-emulate, which then runs every test
exec "$(dirname "$0")/test.sh" host
