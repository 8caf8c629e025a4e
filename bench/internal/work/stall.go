package work

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// The tasks here meet in files in memory, since another VMM's snapshot cuts a worker's streams.
const (
	heapFile = "/dev/shm/heap"
	gapFile  = "/dev/shm/gap"

	tickPeriod = 2 * time.Millisecond
)

func mapHeap(n int) ([]byte, error) {
	f, err := os.OpenFile(heapFile, os.O_RDWR|os.O_CREATE, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if err := f.Truncate(int64(n) * mib); err != nil {
		return nil, err
	}
	return unix.Mmap(int(f.Fd()), 0, n*mib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

func change(heap []byte, stride int) {
	for i := 0; i < len(heap); i += stride * os.Getpagesize() {
		heap[i] = heap[i]%255 + 1 // never zero
	}
}

// writeHeap writes to one page in stride of n MiB.
func writeHeap(n, stride int) error {
	heap, err := mapHeap(n)
	if err != nil {
		return err
	}
	change(heap, stride)
	return unix.Munmap(heap)
}

// churn answers after one pass over the heap, and goes on for ever as fast as it can.
func (w *Worker) churn(n int, _ string) error {
	heap, err := mapHeap(n)
	if err != nil {
		return err
	}
	change(heap, 1)
	if _, err := fmt.Fprintln(w.out); err != nil {
		return err
	}
	for {
		change(heap, 1)
	}
}

// tick answers, and then for ever notes each time between two ticks that is the longest since
// the task gap. It comes before the guest's other processes, so they do not count as a stall.
func (w *Worker) tick(int, string) error {
	runtime.LockOSThread()
	if err := unix.SchedSetAttr(0, &unix.SchedAttr{Policy: unix.SCHED_FIFO, Priority: 1}, 0); err != nil {
		return err
	}
	gaps, err := os.OpenFile(gapFile, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return err
	}
	_, err = fmt.Fprintln(w.out)
	period := unix.NsecToTimespec(int64(tickPeriod))
	var longest time.Duration
	var file unix.Stat_t
	for last := time.Now(); err == nil; {
		_ = unix.Nanosleep(&period, nil) // waking early does no harm
		now := time.Now()
		gap := now.Sub(last)
		last = now
		if err = unix.Fstat(int(gaps.Fd()), &file); err == nil && (file.Size == 0 || gap > longest) {
			longest = gap
			_, err = fmt.Fprintln(gaps, int64(gap))
		}
	}
	return err
}

// gap prints what tick has noted, in nanoseconds, and has it start afresh.
func (w *Worker) gap(int, string) error {
	noted, err := os.ReadFile(gapFile)
	if err != nil {
		return err
	}
	_, err = w.out.Write(noted)
	return errors.Join(err, os.Truncate(gapFile, 0))
}
