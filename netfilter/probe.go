package netfilter

import (
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// MissingModules names the kernel modules that a namespace needs, and that are
// neither loaded nor known to be built in. The kernel loads them on first use
// where it can, so this serves to explain a failure of [New].
func MissingModules() (missing []string) {
	var system unix.Utsname
	_ = unix.Uname(&system) // cannot fail
	builtIn, _ := os.ReadFile("/lib/modules/" + unix.ByteSliceToString(system.Release[:]) + "/modules.builtin")
	for _, name := range []string{"tun", "nf_tables", "nfnetlink_log", "nft_log", "nft_tproxy", "nft_reject_inet"} {
		if _, err := os.Stat("/sys/module/" + name); err != nil && !strings.Contains(string(builtIn), "/"+name+".ko") {
			missing = append(missing, name)
		}
	}
	return missing
}
