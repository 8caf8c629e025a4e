package emulate

import (
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

// On Bochs, init has two stages. The first stays as PID 1 and only carries the
// mailbox's channels. It could not also use the files that it carries: a goroutine
// that is starting a program keeps its processor until the program has been read.
const (
	carrierStage = "carrier"
	carriedStage = "carried"

	firstChannelFD = 3
)

func carry(shares string) error {
	count, err := strconv.Atoi(shares)
	if err != nil {
		return err
	}
	if err := mountAll(mountPoint{"sysfs", "/sys", "sysfs", 0, ""}); err != nil {
		return err
	}
	var disks [2]string
	for i := range disks {
		if disks[i], err = findATADisk(1 + i); err != nil {
			return err
		}
	}
	slots, err := os.OpenFile(disks[0], os.O_RDWR|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	fd, err := unix.Open("/dev/ttyS1", unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("open the bell", err)
	}
	if err := makeFastAndRaw(fd); err != nil {
		return fmt.Errorf("set up the bell: %w", err)
	}

	box := newMailbox(inside, slots, os.NewFile(uintptr(fd), "bell"))
	next := exec.Command(initPath, carriedStage, disks[1])
	next.Stdout, next.Stderr = os.Stdout, os.Stderr
	// The kernel looks for modprobe in PID 1's root, which must change with the second stage's.
	next.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_FS}
	for channel := range channelRoot + 1 + count {
		end, err := box.carry(channel)
		if err != nil {
			return err
		}
		next.ExtraFiles = append(next.ExtraFiles, end)
	}
	if err := next.Start(); err != nil {
		return err
	}
	go func() { box.fail(fmt.Errorf("the second stage ended: %w", next.Wait())) }()
	return <-box.failed
}

func makeFastAndRaw(fd int) error {
	if _, err := term.MakeRaw(fd); err != nil {
		return err
	}
	settings, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return err
	}
	settings.Cflag = settings.Cflag&^unix.CBAUD | unix.B115200 | unix.CLOCAL
	return unix.IoctlSetTermios(fd, unix.TCSETS, settings)
}

// findATADisk waits for the disk on a port. Disks are named in the order that they answer.
func findATADisk(port int) (string, error) {
	pattern := fmt.Sprintf("/sys/devices/pci0000:00/*/ata%d/host*/target*/*/block/*", port)
	for deadline := time.Now().Add(time.Minute); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
		if found, _ := filepath.Glob(pattern); len(found) > 0 {
			path := "/dev/" + filepath.Base(found[0])
			if disk, err := os.Open(path); err == nil {
				return path, disk.Close()
			}
		}
	}
	return "", fmt.Errorf("the disk on ATA port %d: %w", port, fs.ErrNotExist)
}

func serveCarried(disk string) error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return os.NewSyscallError("adopt orphans", err)
	}
	if err := unix.CloseRange(firstChannelFD, firstChannelFD+channelCount, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return os.NewSyscallError("close_range", err)
	}
	w := wiring{disk: disk, transport: func(i int) (string, string) {
		return "files", fmt.Sprintf("trans=fd,rfdno=%d,wfdno=%[1]d,msize=%d", firstChannelFD+channelRoot+i, slotSize/2+slotAlign)
	}}
	for i := range w.ports {
		w.ports[i] = os.NewFile(uintptr(firstChannelFD+i), "port")
	}
	return serve(&w)
}
