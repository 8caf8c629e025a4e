package image

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/internal/sys/calls"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

const runOrder calls.Method[order, Info] = "convert"

// callsFD is the descriptor on which a converter talks to its store.
const callsFD = 3

// passedOn is all that a converter gets of the environment.
var passedOn = []string{"HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY", "https_proxy", "http_proxy", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"}

// Converter runs each conversion in a process of its own, whose user owns nothing. It needs root.
type Converter struct {
	// Program is the path of bulkhead-image.
	Program string
	IDs     jailer.IDRange
}

// carryOut runs an order in the store's Converter, or with none in this process.
func (s *Store) carryOut(ctx context.Context, answers calls.Table, o order) (Info, error) {
	o.Limits, o.RetryDelay, o.StallTimeout = s.Limits, s.retryDelay, s.stallTimeout
	if s.Converter != nil {
		return s.Converter.run(ctx, answers, o)
	}
	return convert(ctx, answers, o)
}

func (c *Converter) run(ctx context.Context, store calls.Table, o order) (Info, error) {
	id, err := jailer.AcquireID(c.IDs)
	if err != nil {
		return Info{}, err
	}
	defer id.Close()
	ours, theirs, err := calls.Pair()
	if err != nil {
		return Info{}, err
	}
	defer theirs.Close()
	conn, err := calls.Open(ours, store)
	if err != nil {
		return Info{}, err
	}
	defer conn.Wait()
	defer conn.Close()

	cmd := exec.Command(c.Program, fmt.Sprint(id.Value()))
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{theirs}, &syscall.SysProcAttr{Setsid: true}
	cmd.Env = []string{"GOMAXPROCS=" + fmt.Sprint(min(runtime.GOMAXPROCS(0), 8))}
	for _, name := range passedOn {
		if value, set := os.LookupEnv(name); set {
			cmd.Env = append(cmd.Env, name+"="+value)
		}
	}
	if err := cmd.Start(); err != nil {
		return Info{}, fmt.Errorf("start the converter: %w", err)
	}
	_ = theirs.Close() // so that its end shows
	info, err := runOrder.Call(ctx, conn, o)
	// Once it is gone, nothing can write to the disk.
	_ = cmd.Process.Kill()
	if exit := cmd.Wait(); errors.Is(err, calls.ErrGone) {
		err = fmt.Errorf("the converter ended: %w", exit)
	}
	return info, err
}

// RunConverter is the body of bulkhead-image. It becomes user before it reads anything.
func RunConverter(user string) error {
	nobody, err := account.Lookup(user)
	if err != nil {
		return err
	}
	table := calls.Table{}
	runOrder.Handle(table, func(r *calls.Request, o order) (Info, error) {
		if o.Source == fromRegistry || o.Source == toRegistry {
			// It keeps them, and they may be root's alone to read.
			_, _ = x509.SystemCertPool()
		}
		if err := errors.Join(os.Chdir("/"), nobody.Become()); err != nil {
			return Info{}, err
		}
		return convert(r.Context, r.Caller, o)
	})
	syscall.CloseOnExec(callsFD)
	conn, err := calls.Open(os.NewFile(callsFD, "calls"), table)
	if err != nil {
		return err
	}
	<-conn.Done()
	return nil
}
