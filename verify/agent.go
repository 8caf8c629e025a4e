package verify

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/bulkhead-vm/bulkhead"
	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/internal/sys/assets"
)

// impostor returns a sandbox whose agent will answer the next request with these
// frames, as one that root has taken over could.
func (t *trial) impostor(frames ...[]byte) *bulkhead.Sandbox {
	box := shared(t, "impostor", func(t *trial) *bulkhead.Sandbox {
		config := t.engineConfig()
		config.AssetsDir = t.folder()
		for name, target := range map[string]string{assets.VMM: assets.VMM, assets.Gateway: assets.Gateway, assets.Kernel: assets.Kernel, assets.Agent: assetProbeDisk} {
			ensure(os.Symlink(t.asset(target), filepath.Join(config.AssetsDir, name)))
		}
		return must(t.open(config).Create(t.ctx, t.spec(bulkhead.Spec{Cold: true})))
	})
	ensure(box.FS().WithContext(t.ctx).WriteFile("answer", bytes.NewReader(slices.Concat(frames...)), 0o600))
	return box
}

func frame(kind protocol.Kind, data string) []byte {
	return append(le.AppendUint32([]byte{byte(kind)}, uint32(len(data))), data...)
}

func reply(r protocol.Reply) []byte { return must(protocol.AppendMessage(nil, r)) }

func entry(name string, mode fs.FileMode, target string) []byte {
	return reply(protocol.Reply{Entry: &protocol.Entry{Name: protocol.Text(name), Mode: mode, Target: protocol.Text(target)}})
}

func exit(code int) []byte { return reply(protocol.Reply{Exit: &protocol.Exit{Code: code}}) }

// command runs one whose start the impostor follows with these frames.
func (t *trial) command(frames ...[]byte) (output string, err error) {
	started := reply(protocol.Reply{Process: &protocol.Process{ID: 1}})
	out, err := t.impostor(started, slices.Concat(frames...)).Command(t.ctx, "any").Output()
	t.worked(err)
	return string(out), err
}

func (t *trial) prints(frames ...[]byte) bool {
	output, _ := t.command(append(frames, exit(0))...)
	return t.saw(output)
}

func (t *trial) stats(frames ...[]byte) bool {
	_, err := t.impostor(frames...).FS().WithContext(t.ctx).Stat("file")
	return t.worked(err)
}

// repeats reports whether the engine's error has the impostor's words as they were.
func (t *trial) repeats(message string) bool {
	_, err := t.impostor(reply(protocol.Reply{Error: &protocol.Error{Message: protocol.Text(message)}})).GuestUsage(t.ctx)
	return !t.worked(err) && strings.Contains(err.Error(), message)
}

const properAnswer = "The answer is well formed."

var agentChecks = []check{
	{"large-message", "The engine refuses a message over its limit.", properAnswer, func(t *trial) bool {
		return t.stats(frame(protocol.Message, `{"Entry":{}}`+strings.Repeat(" ", pick(t, protocol.MaxMessage, 0))))
	}},
	{"large-data", "It refuses a frame of output over its limit.", properAnswer, func(t *trial) bool {
		return t.prints(frame(protocol.Data, t.mark+strings.Repeat(".", pick(t, protocol.MaxData, 0))))
	}},
	{"unknown-frame", "It refuses a frame of an unknown kind.", properAnswer, func(t *trial) bool {
		return t.prints(frame(pick(t, 99, protocol.Data), t.mark))
	}},
	{"empty-frames", "It refuses empty frames, which could go on for ever.", properAnswer, func(t *trial) bool {
		return t.prints(pick(t, frame(protocol.Data, ""), nil), frame(protocol.Data, t.mark))
	}},
	{"broken-json", "It refuses a message that is not JSON.", properAnswer, func(t *trial) bool {
		return t.stats(frame(protocol.Message, `{"Entry":{}`+pick(t, "", "}")))
	}},
	{"data-for-message", "It refuses data where a message is due.", properAnswer, func(t *trial) bool {
		return t.stats(frame(pick(t, protocol.Data, protocol.Message), `{"Entry":{}}`))
	}},
	{"missing-field", "It refuses a reply that lacks what was asked for.", properAnswer, func(t *trial) bool {
		return t.stats(pick(t, reply(protocol.Reply{}), entry("file", 0, "")))
	}},
	{"no-exit-status", "A command whose status never comes has not succeeded.", properAnswer, func(t *trial) bool {
		_, err := t.command(frame(protocol.Data, "output"), pick(t, nil, exit(0)))
		return err == nil
	}},
	{"wrapped-exit-status", "A failure cannot be made to read as 0 in eight bits.", "The status is 0.", func(t *trial) bool {
		_, err := t.command(exit(pick(t, 256, 0)))
		failure, ok := errors.AsType[*bulkhead.ExitError](err)
		return err == nil || ok && failure.Code%256 == 0
	}},
	{"short-file", "A file that is cut short does not pass for a whole one.", properAnswer, func(t *trial) bool {
		_, err := t.impostor(entry("file", 0, ""), frame(protocol.Data, "start"), pick(t, nil, frame(protocol.End, ""))).FS().WithContext(t.ctx).ReadFile("file")
		return t.worked(err)
	}},
	{"path-in-listing", "A listing cannot hold a path for a caller to join to its own.", "The name is plain.", func(t *trial) bool {
		entries, _ := t.impostor(entry(pick(t, "../", "")+t.mark, 0, ""), reply(protocol.Reply{})).FS().WithContext(t.ctx).ReadDir(".")
		return len(entries) > 0
	}},
	{"renamed-file", "A file keeps the name that was asked for.", "That name is asked for.", func(t *trial) bool {
		return t.saw(must(t.impostor(entry(t.mark, 0, "")).FS().WithContext(t.ctx).Stat(pick(t, "file", t.mark))).Name())
	}},
	{"escapes-in-errors", "A guest's error cannot steer a terminal or forge a line of a log.", "The error is plain text.", func(t *trial) bool {
		return t.repeats(pick(t, "\x1b[2J\n", "") + t.mark)
	}},
	{"long-errors", "A guest's error cannot fill a log.", "The error is short.", func(t *trial) bool {
		return t.repeats(strings.Repeat(t.mark, pick(t, 4096, 1)))
	}},
	{"silence", "A silent guest cannot hold a call past its deadline.", "The call has a later deadline.", func(t *trial) bool {
		const deadline, wait = 500 * time.Millisecond, 2 * time.Second
		box, returned := t.impostor(), make(chan struct{})
		ctx, cancel := context.WithTimeout(t.ctx, pick(t, deadline, time.Hour))
		defer cancel()
		go func() {
			defer close(returned)
			_, _ = box.GuestUsage(ctx) // only its return matters
		}()
		select {
		case <-returned:
			return false
		case <-time.After(pick(t, t.patience()/2, wait)):
			t.note = fmt.Sprint("the call had not returned after its deadline of ", deadline)
			return true
		}
	}},
}
