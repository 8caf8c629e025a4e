package emulate

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// intelModels gives Bochs's name for each Intel CPU, all of which have VMX with EPT.
var intelModels = map[string]string{
	"intel":       "corei7_haswell_4770",
	"sandybridge": "corei7_sandy_bridge_2600k",
	"haswell":     "corei7_haswell_4770",
	"broadwell":   "broadwell_ult",
}

const (
	maxIntelCPUs   = 8
	maxIntelMemory = 2 << 30
	// A disk's seeks take time in proportion to how much of it they cross.
	bootDiskSize = 32 << 30
)

var bochsArguments = []string{
	// With no reset after a triple fault, this is how a host that panics ends Bochs.
	"reboot=t",
	"tsc=reliable", "nmi_watchdog=0",
	// Each character on the console costs thousands of instructions.
	"loglevel=1",
	// With this feature Linux copies by the byte, and Bochs takes a step for each.
	"clearcpuid=erms",
	// In Bochs, a CPU in MWAIT can sleep through the write with which another wakes it, until its next timer.
	"idle=halt",
}

// Bochs's descriptors, in the order of ExtraFiles.
const (
	fdBochsConfig = 3 + iota
	fdBochsCommands
	fdBochsMSRs
	fdBochsBoot
	fdBochsScratch
	fdBochsBell
)

// prepareBochs is prepareQEMU for Intel's CPUs.
func (m *machine) prepareBochs(opts Options, scratch *os.File, initrd []byte) error {
	boot, err := memoryFile(nil)
	if err != nil {
		return err
	}
	m.owned.Close(boot)
	if err := boot.Truncate(bootDiskSize); err != nil {
		return err
	}
	// What follows the dashes is for init.
	arguments := fmt.Sprint(strings.Join(kernelArgs, " "), " ", strings.Join(bochsArguments, " "), " -- ", carrierStage, " ", len(opts.Shares))
	if err := writeBootImage(boot, m.kernel.image(), initrd, arguments, opts.Memory); err != nil {
		return err
	}
	// Bochs starts in its debugger, which is to continue, and to quit if it gets another turn.
	for _, text := range []string{bochsConfig(opts), "c\nq\n", performanceCounters()} {
		f, err := memoryFile([]byte(text))
		if err != nil {
			return err
		}
		m.give(f)
	}
	bell, theirBell, err := openPty()
	if err != nil {
		return err
	}
	m.owned.Close(bell)
	m.emulator.ExtraFiles = append(m.emulator.ExtraFiles, boot, scratch)
	m.give(theirBell) // so the bell, and with it every channel, ends with Bochs
	m.emulator.Args = append(m.emulator.Args, "-q", "-f", fdPath(fdBochsConfig), "-rc", fdPath(fdBochsCommands))
	m.emulator.Env = append(m.emulator.Env, "TERM=dumb")

	box := newMailbox(outside, boot, bell)
	m.broken = box.failed
	for port := range m.ports {
		if m.ports[port], err = box.carry(port); err != nil {
			return err
		}
		m.owned.Close(m.ports[port])
	}
	unix.Umask(0) // the host's kernel has applied the command's own
	for i, dir := range append([]string{"/"}, opts.Shares...) {
		conn, err := box.carry(channelRoot + i)
		if err != nil {
			return err
		}
		m.owned.Close(conn)
		go serveFiles(conn, dir, i > 0)
	}
	return nil
}

func bochsConfig(opts Options) string {
	topology := fmt.Sprintf("%d:1:1", opts.CPUs) // sockets, cores and threads
	if opts.SMT {
		topology = fmt.Sprintf("%d:1:2", opts.CPUs/2)
	}
	return strings.Join([]string{
		fmt.Sprintf("memory: guest=%d, host=%[1]d", opts.Memory>>20),
		fmt.Sprintf("cpu: model=%s, count=%s, ips=300000000, reset_on_triple_fault=0, msrs=%s", intelModels[opts.CPU], topology, fdPath(fdBochsMSRs)),
		"clock: sync=none, time0=utc",
		"ata0-master: type=disk, mode=flat, path=" + fdPath(fdBochsBoot),
		"ata1: enabled=1, ioaddr1=0x170, ioaddr2=0x370, irq=15",
		"ata1-master: type=disk, mode=flat, path=" + fdPath(fdBochsScratch),
		"boot: disk",
		"com1: enabled=1, mode=file, dev=" + fdPath(unix.Stdout),
		"com2: enabled=1, mode=term, dev=" + fdPath(fdBochsBell),
		"display_library: term",
		"sound: driver=dummy",
		"speaker: enabled=0",
		"log: /dev/null",
		"panic: action=fatal",
		"",
	}, "\n")
}

// performanceCounters defines MSRs that hold their values. Without them Linux finds
// no PMU, and KVM behaves as it does on no real server.
func performanceCounters() string {
	var lines strings.Builder
	for _, span := range [][2]int{
		{0xc1, 0xc8},   // IA32_PMC
		{0x186, 0x18d}, // IA32_PERFEVTSEL
		{0x309, 0x30b}, // IA32_FIXED_CTR
		{0x345, 0x345}, // IA32_PERF_CAPABILITIES
		{0x38d, 0x390}, // IA32_FIXED_CTR_CTRL, and the global status and controls
	} {
		for msr := span[0]; msr <= span[1]; msr++ {
			// The type, and both halves of the first value, the reserved bits and the ignored bits.
			fmt.Fprintf(&lines, "0x%03x 0%s\n", msr, strings.Repeat(" 00000000", 6))
		}
	}
	return lines.String()
}
