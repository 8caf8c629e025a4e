package bench

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/bench/internal/peer"
)

const runtimeMiB = 256

// language is a runtime's commands. Both print the greeting, and the second then waits for input.
type language struct {
	name        string
	hello, wait []string
}

func measurePython(s *session) error {
	const hello = "print('" + greeting + "', flush=True)"
	return s.measureLanguage(s.options.Python, language{
		"python", []string{"python3", "-c", hello}, []string{"python3", "-c", "import asyncio, json, sqlite3, ssl; " + hello + "; input()"},
	})
}

func measureNode(s *session) error {
	const hello = "console.log('" + greeting + "')"
	return s.measureLanguage(s.options.Node, language{
		"node", []string{"node", "-e", hello}, []string{"node", "-e", "require('https'); require('fs'); " + hello + "; process.stdin.resume()"},
	})
}

func (s *session) measureLanguage(root string, l language) (err error) {
	if root == "" {
		s.report.note("The group " + l.name + " was not measured, since no root or image was named.")
		return nil
	}
	spec := bulkhead.Spec{Image: root, Memory: runtimeMiB * mib, Progress: func(bulkhead.ImageProgress) { s.alive() }}
	if info, err := os.Stat(root); err == nil && info.Mode().IsRegular() {
		spec.RootFS, spec.Image = root, ""
	}
	ready, bare, err := s.engines()
	if err != nil {
		return err
	}
	box, err := bare.Create(s.ctx, spec)
	if err != nil {
		return err
	}
	parent, err := ready.Create(s.ctx, spec)
	if err != nil {
		return err
	}
	if _, err := greet(s.ctx, sandbox{parent}, l.hello); err != nil {
		return err
	}
	trials := []trial{
		s.create(l.name+"/first/vmm=bulkhead", ready, spec, l.hello),
		roundTrip(l.name+"/again", sandbox{box}, l.hello),
		{l.name + "/from=fork", "ms", func(m *sample) error {
			return errors.Join(m.fork(parent, l.hello), ready.Warm(s.ctx, spec))
		}},
		{l.name + "/private/vmm=bulkhead", "MiB", func(m *sample) error {
			waiting, err := bare.Create(s.ctx, spec)
			if err != nil {
				return err
			}
			return errors.Join(m.weighWaiting(sandbox{waiting}, waiting.Info().PID, l.wait), waiting.Close())
		}},
	}
	for _, vmm := range s.vmms {
		if spec.RootFS == "" || peer.IsJailed(vmm) {
			continue
		}
		more, err := s.peerLanguage(vmm, spec.RootFS, l)
		if err != nil {
			return err
		}
		trials = append(trials, more...)
	}
	return s.sample(trials...)
}

func (s *session) peerLanguage(vmm peer.VMM, root string, l language) (_ []trial, err error) {
	shape := peer.Shape{Memory: runtimeMiB * mib}
	if shape.Root, err = filepath.Abs(root); err != nil {
		return nil, err
	}
	saved, err := s.peerSnapshot(vmm, shape)
	if err != nil {
		return nil, err
	}
	shape.From = saved
	return []trial{
		s.launch(l.name+"/first", vmm, shape, l.hello),
		{l.name + "/private/vmm=" + vmm.Name(), "MiB", func(m *sample) error {
			g, err := s.startPeer(vmm, shape)
			if err != nil {
				return err
			}
			return errors.Join(m.weighWaiting(agent(g.Dial), g.PID(), l.wait), g.Close())
		}},
	}, nil
}

// weighWaiting takes the anonymous memory of a VMM, its guest's included, once command has greeted.
func (m *sample) weighWaiting(g guest, pid int, command []string) error {
	stdin, in := io.Pipe()
	out, stdout := io.Pipe()
	defer in.Close()
	defer out.Close()
	go func() {
		_ = stdout.CloseWithError(cmp.Or(g.run(m.session.ctx, stdin, stdout, command...), io.EOF)) // this never fails
	}()
	if _, err := io.ReadFull(out, make([]byte, len(greeting)+1)); err != nil {
		return err
	}
	kib, err := readNumber(fmt.Sprintf("/proc/%d/smaps_rollup", pid), "\nAnonymous:")
	m.value = float64(kib) / 1024
	return err
}
