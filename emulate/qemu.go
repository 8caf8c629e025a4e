package emulate

import (
	"crypto/sha256"
	"fmt"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
)

// QEMU's descriptors, in the order of ExtraFiles.
const (
	fdInitrd = 3 + iota
	fdDisk
	fdFirstPort
)

// hiddenFeatures are what QEMU gets wrong, or emulates slowly.
var hiddenFeatures = []string{
	// QEMU 7.2's CMPXCHG16B can leave a pointer in the flags, which now and then crashes a kernel.
	"cx16=off",
	// With ERMS a kernel copies and clears by REP MOVSB and STOSB, and QEMU takes a step for each byte.
	"erms=off",
	// With SMAP each access to user memory changes the CPU's mode twice, and each mode has its own TLB to refill.
	"smap=off",
}

// quickKernelArgs spare the host's kernel work that no program on it can see.
var quickKernelArgs = []string{
	// An unrolled loop clears a page sooner than REP STOSQ does.
	"clearcpuid=rep_good",
	// Hardening, of a host that is not a sandbox.
	"init_on_alloc=0", "randomize_kstack_offset=off", "hardened_usercopy=off",
	// The other security modules have no policy here, but their hooks would still run.
	"lsm=landlock,lockdown,yama",
}

// prepareQEMU gives the emulator its arguments and files, and the machine its ports.
func (m *machine) prepareQEMU(opts Options, scratch *os.File, initrd []byte) error {
	archive, err := memoryFile(initrd)
	if err != nil {
		return err
	}
	m.give(archive)
	m.emulator.ExtraFiles = append(m.emulator.ExtraFiles, scratch)
	for i := range m.ports {
		ours, theirs, err := socketPair()
		if err != nil {
			return err
		}
		m.ports[i] = ours
		m.owned.Close(ours)
		m.give(theirs)
	}
	m.emulator.Args = append(m.emulator.Args, qemuArgs(opts, m.kernel)...)
	// QEMU looks translated code up in large tables on its heap, which this puts in huge pages.
	m.emulator.Env = append(m.emulator.Env, "GLIBC_TUNABLES=glibc.malloc.hugetlb=1")
	m.losesTimer = !opts.ICount // there the timer runs on the CPU's own thread
	return nil
}

func qemuArgs(opts Options, kernel hostKernel) []string {
	diskCache := "unsafe"
	if opts.StateDisk != "" {
		diskCache = "writeback"
	}
	// Counts of instructions need the CPU that hardware has, and the kernel as it is shipped.
	cpu, commandLine := []string{"max", "la57=off"}, kernelArgs
	if !opts.ICount {
		cpu = slices.Concat(cpu, hiddenFeatures)
		commandLine = slices.Concat(kernelArgs, quickKernelArgs)
	}
	args := []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-nic", "none",
		// Nested SVM is unstable in QEMU with a second CPU.
		"-accel", "tcg", "-cpu", strings.Join(cpu, ","), "-smp", "1",
		"-m", strconv.FormatInt(opts.Memory>>20, 10),
		"-serial", "stdio",
		"-kernel", kernel.image(), "-initrd", fdPath(fdInitrd), "-append", strings.Join(commandLine, " "),
		"-drive", "if=virtio,format=raw,discard=unmap,file.locking=off,cache=" + diskCache + ",file=" + fdPath(fdDisk),
		"-device", fmt.Sprintf("virtio-serial-pci,max_ports=%d", portCount+1),
		"-virtfs", export(mountTag(0), "/") + ",readonly=on",
	}
	for port := range portCount {
		// Number 0 is reserved for a console.
		args = append(args,
			"-chardev", fmt.Sprintf("socket,id=port%d,fd=%d", port, fdFirstPort+port),
			"-device", fmt.Sprintf("virtserialport,chardev=port%d,nr=%d", port, port+1))
	}
	for i, dir := range opts.Shares {
		args = append(args, "-virtfs", export(mountTag(1+i), dir))
	}
	if opts.Tap != "" {
		// Hosts on one bridge need different addresses.
		sum := sha256.Sum256([]byte(opts.Tap))
		args = append(args,
			"-netdev", "tap,id=card,script=no,downscript=no,ifname="+opts.Tap,
			"-device", "virtio-net-pci,netdev=card,romfile=,mac="+net.HardwareAddr(append([]byte{2}, sum[:5]...)).String())
	}
	if opts.ICount {
		args = append(args, "-icount", "shift=0")
	}
	return args
}

func mountTag(i int) string { return "files" + strconv.Itoa(i) }

func export(tag, dir string) string {
	// In QEMU's options a doubled comma is a plain one.
	return "local,security_model=none,multidevs=remap,mount_tag=" + tag + ",path=" + strings.ReplaceAll(dir, ",", ",,")
}
