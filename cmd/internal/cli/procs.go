package cli

import (
	"os"
	"runtime"
	"slices"

	"github.com/spf13/cobra"
)

// Before any Go code runs, the runtime takes memory for every CPU of the host, and on a
// large one starts a collection with hundreds of threads. Only GOMAXPROCS prevents that.
// So the build makes start the program's entry point, which adds the variable.

// start is linked with -E, and never called.
func start() //nolint:unused // the linker uses it

// startProcs is the value that start gives, spelt as no user would.
const startProcs = "004"

// setProcs runs before each command. One that has a single sandbox or none needs few CPUs.
func setProcs(cmd *cobra.Command, _ []string) {
	if os.Getenv("GOMAXPROCS") != startProcs {
		return // the user's own comes first, and wins
	}
	_ = os.Unsetenv("GOMAXPROCS") // it cannot fail
	most := runtime.GOMAXPROCS(0)
	if slices.Contains([]string{"serve", "worker", "route", "setup", "bench"}, cmd.Name()) {
		most = 64 // more would only add to each collection
	}
	if runtime.NumCPU() > most {
		runtime.GOMAXPROCS(most)
	} else {
		runtime.SetDefaultGOMAXPROCS() // which heeds a container's limit
	}
}
