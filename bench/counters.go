package bench

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// counterNames are in the order of counters.read.
var counterNames = []string{"exits", "guest-faults", "host-faults"}

// counters reads totals for the whole host, which take in any VMM and all its helpers.
// A nil one reads nothing.
type counters struct{ debugfs int }

// openCounters mounts debugfs where nothing else can see it.
func openCounters() (*counters, error) {
	config, err := unix.Fsopen("debugfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("open debugfs: %w", err)
	}
	defer unix.Close(config)
	c := &counters{}
	if err = unix.FsconfigCreate(config); err == nil {
		c.debugfs, err = unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_RDONLY)
	}
	if err != nil {
		return nil, fmt.Errorf("mount debugfs: %w", err)
	}
	if _, err := c.totals(); err != nil {
		c.close()
		return nil, err
	}
	return c, nil
}

func (c *counters) close() {
	if c != nil {
		_ = unix.Close(c.debugfs)
	}
}

func (c *counters) read() []uint64 {
	if c == nil {
		return nil
	}
	totals, _ := c.totals() // a sample then has no counts, which the report shows
	return totals
}

func (c *counters) totals() ([]uint64, error) {
	kvm := fmt.Sprintf("/proc/self/fd/%d/kvm/", c.debugfs)
	exits, err1 := readNumber(kvm+"exits", "")
	guest, err2 := readNumber(kvm+"pf_taken", "")
	host, err3 := readNumber("/proc/vmstat", "\npgfault ")
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	return []uint64{exits, guest, host}, nil
}

// readNumber returns the number after key in one of the kernel's files.
func readNumber(path, key string) (uint64, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	_, rest, _ := bytes.Cut(text, []byte(key))
	for field := range bytes.FieldsSeq(rest) {
		return strconv.ParseUint(string(field), 10, 64)
	}
	return 0, fmt.Errorf("%s has no %q", path, key)
}
