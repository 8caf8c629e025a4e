package engine

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/bulkhead-vm/bulkhead/api"
	"github.com/bulkhead-vm/bulkhead/internal/egress"
	"github.com/bulkhead-vm/bulkhead/internal/engine/helper"
	"github.com/bulkhead-vm/bulkhead/internal/sys/account"
	"github.com/bulkhead-vm/bulkhead/jailer"
)

// openHelper is the last step that needs root.
func (e *Engine) openHelper(o *Options) (err error) {
	c := &e.config
	config := helper.Config{
		AssetsDir: c.AssetsDir, StateDir: e.store.Name(), IDs: e.jailIDs(), Durable: c.Durable, RemoteKeyFile: c.RemoteKeyFile,
		CgroupParent: c.CgroupParent, NoCgroups: c.NoCgroups, NoCoreScheduling: c.NoCoreScheduling, MemoryLimit: c.MemoryLimit,
		Owner: e.store.Owner, Front: e.store.User(), LiveDir: e.liveDir,
	}
	if c.Durable {
		if config.Pools, err = e.store.Notes(); err != nil {
			return err
		}
	}
	if o.Front == nil {
		e.helper = helper.InProcess(config)
	} else if err := e.giveUpRoot(*o.Front, config); err != nil {
		return err
	}

	e.jails = cmp.Or[helper.Jails](o.Jails, e.helper)
	network := cmp.Or[egress.Host](o.Network, egressHost{e.helper})
	gateway := egress.Config{Host: network, Upstream: c.Upstream, Spares: c.Spares, Timeout: c.Timeout, LastRetry: o.GatewayRetry, Logger: e.log}
	if e.fleet != nil {
		gateway.IsCluster = e.fleet.IsCluster
	}
	e.gateway = egress.New(gateway)
	return nil
}

func (e *Engine) jailIDs() jailer.IDRange {
	return jailer.IDRange{First: e.config.FirstID, Count: e.config.IDs}
}

func (e *Engine) giveUpRoot(front account.User, config helper.Config) (err error) {
	if config.IDs.Contains(front.UID) {
		return fmt.Errorf("%w user %d: it is among the jails' ids", api.ErrInvalid, front.UID)
	}
	if err := e.shelf.HandOver(front); err != nil {
		return err
	}
	if e.helper, err = helper.Start(config); err != nil {
		return err
	}
	if err := front.Become(); err != nil {
		return errors.Join(err, e.helper.Close())
	}
	e.images.Login = e.helper.Login
	if config.RemoteKeyFile != "" {
		e.shelf.UseKey(helper.RemoteKey{Client: e.helper})
	}
	return nil
}

// Helper returns what does the engine's work as root.
func (e *Engine) Helper() *helper.Client { return e.helper }

// egressHost only changes a result's type.
type egressHost struct{ *helper.Client }

func (h egressHost) StartGateway() (_ egress.Process, socket, log *os.File, err error) {
	return h.Client.StartGateway()
}

// reach keeps a way to the assets and to those files, for the state folder's user.
func (e *Engine) reach(files []string) error {
	user := e.store.User()
	if user == nil {
		return nil
	}
	folders := []string{e.config.AssetsDir}
	if resolved, err := filepath.EvalSymlinks(e.config.AssetsDir); err == nil {
		folders = append(folders, resolved) // as a kept disk records it
	}
	for _, file := range files {
		folders = append(folders, filepath.Dir(file))
	}
	for _, name := range slices.Compact(folders) {
		folder, err := account.Reach(name, user)
		if err != nil {
			return err
		}
		e.reached = append(e.reached, folder)
	}
	return nil
}

// wayTo returns the path by which the state folder's user can open a file.
func (e *Engine) wayTo(path string) string {
	for _, folder := range e.reached {
		if filepath.Dir(path) == folder.Name {
			return folder.Join(filepath.Base(path))
		}
	}
	return path
}

func (e *Engine) asset(name string) string { return filepath.Join(e.config.AssetsDir, name) }

func (e *Engine) closeReached() (err error) {
	for _, folder := range e.reached {
		err = errors.Join(err, folder.Close())
	}
	return err
}
