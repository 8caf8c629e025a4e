package hostcheck

import (
	"io/fs"
	"path"
	"strings"
)

// SMT says whether a sandbox can share a core with anything else. coreScheduling is why
// sandboxes will not get cores to themselves, or nil if they will.
func (h Host) SMT(coreScheduling error) Finding {
	f := Finding{Name: "SMT"}
	switch {
	case h.read("sys/devices/system/cpu/smt/active") != "1":
		f.Detail = "off"
	case coreScheduling == nil:
		f.Detail = "on, and core scheduling gives each sandbox whole cores"
	default:
		f.Warning = "it is on, so a sandbox can share a core and watch what else runs there: " + coreScheduling.Error()
		f.Remedy = "use core scheduling, which needs a kernel with CONFIG_SCHED_CORE, or turn SMT off with \"nosmt\" on the kernel's command line"
	}
	return f
}

// Vulnerabilities has a warning for each that the kernel knows to be open, in whole or in
// part, and then a list of the rest.
func (h Host) Vulnerabilities() (found []Finding) {
	var closed []string
	paths, _ := fs.Glob(h.Root, "sys/devices/system/cpu/vulnerabilities/*") // the pattern is sound
	for _, file := range paths {
		name, state := path.Base(file), h.read(file)
		if remedy := h.remedyFor(state); remedy != "" {
			found = append(found, Finding{Name: "CPU vulnerability " + name, Warning: state, Remedy: remedy})
		} else if state != "Not affected" {
			closed = append(closed, name+" ("+state+")")
		}
	}
	if len(closed) > 0 {
		found = append(found, Finding{Name: "CPU mitigations", Detail: strings.Join(closed, ", ")})
	}
	return found
}

// remedyFor reads the wording of Linux's Documentation/admin-guide/hw-vuln.
func (h Host) remedyFor(state string) string {
	state = strings.ToLower(state)
	switch apartFromSMT := strings.ReplaceAll(state, "smt vulnerable", ""); {
	case !strings.Contains(state, "vulnerable"):
		return ""
	case !strings.Contains(apartFromSMT, "vulnerable"):
		return "turn SMT off with \"nosmt\": core scheduling keeps sandboxes from each other, but not from the host's kernel on a sibling thread"
	case strings.Contains(h.read("proc/cmdline"), "mitigations=off"):
		return "take \"mitigations=off\" off the kernel's command line, and reboot"
	default:
		return "update the CPU's microcode and the kernel, check that no kernel argument turns the mitigation off, and reboot"
	}
}
