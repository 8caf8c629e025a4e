package bench

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"path/filepath"

	"github.com/bulkhead-vm/bulkhead/bench/internal/peer"
	"github.com/bulkhead-vm/bulkhead/bench/internal/work"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/engine/machine"
	"github.com/bulkhead-vm/bulkhead/internal/storage/store"
	"github.com/bulkhead-vm/bulkhead/jailer"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

const transferMiB = 8

func transfer(name, vmm string, w *worker, task, arg string) trial {
	return rate(name+"/vmm="+vmm, "MiB/s", transferMiB, w.task(task, transferMiB, arg))
}

func measureThroughput(s *session) error {
	all, err := s.contenders()
	if err != nil {
		return err
	}
	var workers []*worker
	for _, c := range all {
		workers = append(workers, s.startWorker(c))
	}
	var trials []trial
	for _, t := range [][3]string{{"block-write", "write", "/file"}, {"block-read", "read", "/file"}, {"vsock-in", "drain"}, {"vsock-out", "send"}} {
		for i, c := range all {
			trials = append(trials, transfer("throughput/"+t[0], c.name, workers[i], t[1], t[2]))
		}
	}
	return s.sample(trials...)
}

// measureNetwork compares the devices alone, each on a bare tap.
func measureNetwork(s *session) error {
	var in, out []trial
	add := func(name string, start func(*peer.Link) (guest, error)) error {
		link, err := peer.NewLink()
		if err != nil {
			return err
		}
		s.cleanup.Close(link)
		go work.Answer(link.Listener)
		g, err := start(link)
		if err != nil {
			return err
		}
		w, address := s.startWorker(g), link.Listener.Addr().String()
		in, out = append(in, transfer("network/in", name, w, "fetch", address)), append(out, transfer("network/out", name, w, "upload", address))
		return nil
	}
	if err := add("bulkhead", s.bootOnLink); err != nil {
		return err
	}
	for _, vmm := range s.vmms {
		err := add(vmm.Name(), func(link *peer.Link) (guest, error) {
			g, err := s.startPeer(vmm, peer.Shape{Link: link})
			return agent(g.Dial), err
		})
		if err != nil {
			return err
		}
	}
	return s.sample(append(in, out...)...)
}

// bootOnLink starts a jailed VMM below the engine, which would put its gateway on the tap.
func (s *session) bootOnLink(link *peer.Link) (_ guest, err error) {
	c := &s.options.Config
	config := machine.Config{Timeout: c.Timeout, Logger: slog.Default()}
	if config.Store, err = store.Open(filepath.Join(c.StateDir, "bare"), ""); err != nil {
		return nil, err
	}
	s.cleanup.Push(func() error { return config.Store.Close(true) })
	jails := helper.InProcess(helper.Config{
		AssetsDir: c.AssetsDir, StateDir: config.Store.Name(), IDs: jailer.IDRange{First: c.FirstID, Count: c.IDs},
		CgroupParent: c.CgroupParent, NoCgroups: c.NoCgroups, Owner: config.Store.Owner,
	})
	s.cleanup.Close(jails)
	config.Jails = jails
	host, err := machine.NewHost(config)
	if err != nil {
		return nil, err
	}
	s.cleanup.Push(func() error { _, err := host.Close(); return err })

	from := &store.Snapshot{Manifest: store.Manifest{Shape: store.Shape{CPUs: 1, Memory: guestMiB * mib, Disk: diskSize, Network: true}}}
	options := &machine.Options{From: from, Hostname: "bench", Setup: protocol.Setup{RootType: "erofs", Network: link.Network()}}
	options.MAC, err = net.ParseMAC(netfilter.GuestMAC)
	for name, file := range map[string]**store.File{"vmlinux": &options.Kernel, "agent.erofs": &from.AgentDisk, "bench.erofs": &from.RootDisk} {
		var failure error
		*file, failure = store.OpenForeign(s.asset(name))
		defer (*file).Release()
		err = errors.Join(err, failure)
	}
	if err != nil {
		return nil, err
	}
	if options.Tap, err = link.OpenTap(); err != nil {
		return nil, err
	}
	defer options.Tap.Close()
	m, err := host.Start(s.ctx, options)
	if err != nil {
		return nil, err
	}
	s.cleanup.Close(m)
	s.alive()
	return agent(func(ctx context.Context, r *protocol.Request) (*protocol.Conn, error) {
		call, err := m.Open(ctx, r, nil)
		if err != nil {
			return nil, err
		}
		return call.Conn, call.Release()
	}), nil
}
