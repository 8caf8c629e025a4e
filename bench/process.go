package bench

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
)

// measureProcess times the command line's whole process, from its start to its exit.
func measureProcess(s *session) error {
	if len(s.options.Program) == 0 {
		s.report.note("The command line was not measured, since no program was named.")
		return nil
	}
	run := []string{"run", "--rootfs", s.asset("bench.erofs"), fmt.Sprintf("--memory=%dM", guestMiB)}
	return s.sample(
		s.process("process/version", "bulkhead ", "version"),
		s.process("process/run", greeting, slices.Concat(run, []string{"--"}, echo)...),
		s.process("process/run/cold", greeting, slices.Concat(run, []string{"--cold", "--"}, echo)...),
	)
}

func (s *session) process(name, prints string, args ...string) trial {
	return trial{name, "ms", func(m *sample) error {
		err := m.time("", func(ctx context.Context) error {
			cmd := exec.CommandContext(ctx, s.options.Program[0], slices.Concat(s.options.Program[1:], args)...)
			cmd.Env = append(os.Environ(), "BULKHEAD_STATE="+s.options.Config.StateDir, "BULKHEAD_ASSETS="+s.options.Config.AssetsDir)
			out, err := cmd.CombinedOutput()
			if err != nil || !strings.Contains(string(out), prints) {
				return fmt.Errorf("it ended with %v, and printed %.300q", cmd.ProcessState, out)
			}
			return nil
		})
		// Its machine has ended, and taken KVM's counts with it.
		m.counts = slices.DeleteFunc(m.counts, func(count Series) bool { return count.Name != "host-faults" })
		return err
	}}
}
