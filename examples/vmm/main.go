// Command vmm boots Linux with packages vmm and virtio alone: no engine, agent or
// jail. A VMM for code that you distrust belongs in a jail; see package jailer.
//
//	vmm out/lib/bulkhead/vmlinux out/lib/bulkhead/root.erofs
package main

import (
	"bytes"
	"errors"
	"log"
	"os"
	"runtime"

	"github.com/bulkhead-vm/bulkhead/virtio/blk"
	"github.com/bulkhead-vm/bulkhead/vmm"
)

// Linux resets the machine when its first process ends, so that one waits for the
// serial port to drain.
const arguments = `loglevel=0 root=/dev/vda rootfstype=erofs ro PATH=/bin init=/bin/sh -- -c "uname -s; sleep 1"`

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: vmm KERNEL ROOT")
	}
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 4)) // as vmm.Config asks
	if err := run(open("/dev/kvm", os.O_RDWR), open(os.Args[1], os.O_RDONLY), open(os.Args[2], os.O_RDONLY)); err != nil {
		log.Fatal(err)
	}
}

func open(path string, flag int) *os.File {
	f, err := os.OpenFile(path, flag, 0)
	if err != nil {
		log.Fatal(err)
	}
	return f
}

func run(kvm, kernel, root *os.File) (err error) {
	info, err := root.Stat()
	if err != nil {
		return err
	}
	disk, err := blk.New(blk.Config{Disk: blk.File(root), Size: info.Size(), ReadOnly: true})
	if err != nil {
		return err
	}
	machine, err := vmm.New(vmm.Config{KVM: kvm, CPUs: 1, Memory: 128 << 20})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, machine.Close()) }()
	if err := machine.AddDevices(vmm.Device{Device: disk, Slow: true}); err != nil {
		return err
	}
	if err := machine.Boot(kernel, arguments); err != nil {
		return err
	}
	machine.Resume()
	if cause := machine.Wait(); !errors.Is(cause, vmm.ErrReset) {
		return cause
	}
	_, err = os.Stdout.Write(bytes.ReplaceAll(machine.Console(), []byte("\r"), nil))
	return err
}
