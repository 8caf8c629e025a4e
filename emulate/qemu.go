package emulate

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// QEMU's descriptors, in the order of ExtraFiles.
const (
	fdInitrd = 3 + iota
	fdDisk
	fdFirstPort
)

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
	m.losesTimer = !opts.ICount // there the timer runs on the CPU's own thread
	return nil
}

func qemuArgs(opts Options, kernel hostKernel) []string {
	diskCache := "unsafe"
	if opts.StateDisk != "" {
		diskCache = "writeback"
	}
	// QEMU 7.2's CMPXCHG16B can leave a pointer in the flags, which now and then
	// crashes a kernel. Counts of instructions need the CPU that hardware has.
	cpu := "max,la57=off,cx16=off"
	if opts.ICount {
		cpu = "max,la57=off"
	}
	args := []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-nic", "none",
		// Nested SVM is unstable in QEMU with a second CPU.
		"-accel", "tcg", "-cpu", cpu, "-smp", "1",
		"-m", strconv.FormatInt(opts.Memory>>20, 10),
		"-serial", "stdio",
		"-kernel", kernel.image(), "-initrd", fdPath(fdInitrd), "-append", strings.Join(kernelArgs, " "),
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
