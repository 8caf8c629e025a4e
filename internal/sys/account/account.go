// Package account lets a root process become another user, or act on files as one.
//
// A folder that has been handed to the daemon's user holds whatever that user put there,
// links included. So root never follows a path in it with its own rights.
package account

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/user"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// User is a user and its group.
type User struct{ UID, GID uint32 }

// Daemon is the default user of the daemon. It lies just below the jails' default range,
// and like those it needs no account.
var Daemon = User{1_899_999_999, 1_899_999_999}

// Root is for work that needs root's rights in the middle of another user's.
var Root = &User{}

// Lookup takes an account's name, or a number for both the user and the group.
func Lookup(text string) (User, error) {
	uid, gid := text, text
	if strings.Trim(text, "0123456789") != "" {
		found, err := user.Lookup(text)
		if err != nil {
			return User{}, err
		}
		uid, gid = found.Uid, found.Gid
	}
	return parse(uid + ":" + gid)
}

func parse(text string) (User, error) {
	var u User
	if _, err := fmt.Sscanf(text+"\n", "%d:%d\n", &u.UID, &u.GID); err != nil || min(u.UID, u.GID) == 0 || max(u.UID, u.GID) > math.MaxInt32 {
		return u, fmt.Errorf("%.40q is not a user and a group from 1 to %d", text, math.MaxInt32)
	}
	return u, nil
}

// Become makes the whole process u for good, with no capability and no way to gain one.
// It needs a program that was built without cgo.
func (u User) Become() error {
	prctl := func(option, value uintptr) error {
		if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_PRCTL, option, value, 0); errno != 0 {
			return errno
		}
		return nil
	}
	for _, step := range []struct {
		name string
		run  func() error
	}{
		{"set no_new_privs", func() error { return prctl(unix.PR_SET_NO_NEW_PRIVS, 1) }},
		{"leave the supplementary groups", func() error { return syscall.Setgroups(nil) }},
		{"change the group", func() error { return syscall.Setresgid(int(u.GID), int(u.GID), int(u.GID)) }},
		{"change the user", func() error { return syscall.Setresuid(int(u.UID), int(u.UID), int(u.UID)) }},
		{"forbid core dumps and tracing", func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }},
		{"check that no capability is left", checkNoCapabilities},
	} {
		if err := step.run(); err != nil {
			return fmt.Errorf("become user %d: %s: %w", u.UID, step.name, err)
		}
	}
	return nil
}

// checkNoCapabilities is for inherited security bits, which would keep them.
func checkNoCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	if sets[0].Permitted|sets[1].Permitted != 0 {
		return errors.New("some survived the change of user")
	}
	return nil
}

// Act gives the calling goroutine u's rights to files, until done. Calls may nest. It does
// nothing for a nil user, or in a process that is not root.
func (u *User) Act() (done func()) {
	if u == nil || os.Geteuid() != 0 {
		return func() {}
	}
	// These calls change the calling thread alone. None can fail for root.
	runtime.LockOSThread()
	groups, _ := unix.Getgroups()
	_ = unix.Setgroups(nil)
	gid, _ := unix.SetfsgidRetGid(int(u.GID))
	uid, _ := unix.SetfsuidRetUid(int(u.UID))
	return func() {
		_, _, _ = unix.Setfsuid(uid), unix.Setfsgid(gid), unix.Setgroups(groups)
		runtime.UnlockOSThread()
	}
}
