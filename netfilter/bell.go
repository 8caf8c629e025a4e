package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// From linux/netfilter/nfnetlink_log.h.
const (
	nfulnlMsgConfig  = 1
	nfulaCfgCmd      = 1
	nfulaCfgTimeout  = 4
	nfulnlCfgCmdBind = 1
)

const (
	logGroup = 1
	// How long the kernel gathers log entries, in hundredths of a second.
	logDelay = 10
)

// A bell is an nflog socket that becomes readable when a packet is dropped, so
// that nobody need poll the counters. Its messages are never read for content,
// and it does not matter how many overflow.
type bell struct {
	conn   *netlink.Conn
	closed atomic.Bool
}

// newBell makes the bell in the calling thread's namespace.
func newBell() (*bell, error) {
	conn, err := netlink.Dial(unix.NETLINK_NETFILTER, nil)
	if err != nil {
		return nil, fmt.Errorf("open a netfilter socket: %w", err)
	}
	attributes, err := netlink.MarshalAttributes([]netlink.Attribute{
		{Type: nfulaCfgCmd, Data: []byte{nfulnlCfgCmdBind}},
		{Type: nfulaCfgTimeout, Data: binary.BigEndian.AppendUint32(nil, logDelay)},
	})
	if err == nil {
		_, err = conn.Execute(netlink.Message{
			Header: netlink.Header{Type: unix.NFNL_SUBSYS_ULOG<<8 | nfulnlMsgConfig, Flags: netlink.Request | netlink.Acknowledge},
			Data:   append([]byte{unix.AF_UNSPEC, unix.NFNETLINK_V0, 0, logGroup}, attributes...),
		})
	}
	if err = errors.Join(err, conn.SetReadBuffer(8<<10)); err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("listen for dropped packets, which needs the module nfnetlink_log: %w", err)
	}
	return &bell{conn: conn}, nil
}

// ring is the statement that rings the bell.
func ring() []expr.Any {
	return []expr.Any{&expr.Log{Key: 1 << unix.NFTA_LOG_GROUP, Group: logGroup}}
}

func (b *bell) wait() error {
	raw, err := b.conn.SyscallConn()
	if err == nil {
		err = raw.Read(func(fd uintptr) bool { return discard(int(fd)) })
	}
	if b.closed.Load() {
		return net.ErrClosed
	}
	return err
}

func (b *bell) Close() error {
	b.closed.Store(true)
	return b.conn.Close()
}

// discard empties a netlink socket, and reports whether it held anything.
func discard(fd int) (some bool) {
	// The bound is for a guest that rings as fast as this reads.
	for range 1 << 16 {
		if _, _, err := unix.Recvfrom(fd, nil, unix.MSG_DONTWAIT); err != nil && !errors.Is(err, unix.ENOBUFS) {
			break
		}
		some = true
	}
	return some
}
