package netfilter

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"time"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

const (
	// Both are limits, not allocations. A batch must fit the send buffer
	// whole, and its acknowledgements the receive buffer.
	sendBuffer    = 32 << 20
	receiveBuffer = 8 << 20

	// The kernel answers within the call that sends, so this passes only if
	// the library waits for an answer that a failed batch never gets.
	answerTimeout = time.Minute

	reg = unix.NFT_REG32_00 // the first of sixteen 4-byte registers
)

// table is the namespace's nftables table:
//
//	prerouting  drop IPv6 and forged sources, reject all but TCP and UDP,
//	            jump to policy, go to refuse
//	policy      rewritten by apply: go to deliver or refuse
//	deliver     tproxy to the sockets; go to refuse if they are closed
//	refuse      note the destination, count, reject
//	forward     drop
//	output      drop all but IPv4 to the guest
type table struct {
	// The connection lasts, since closing one waits for an RCU grace period.
	conn   *nftables.Conn
	socket *netlink.Conn

	table      *nftables.Table
	policy     *nftables.Chain
	refused    *nftables.Set
	labels     *nftables.Set
	current    *nftables.Set // what policy looks up; nil before the first apply
	generation uint32
}

// newTable builds the table in the calling thread's namespace. An adopted one has
// a table already, which this replaces in one transaction, keeping only its labels.
func newTable(tapIndex int, adopted bool) (*table, error) {
	t := &table{table: &nftables.Table{Family: nftables.TableFamilyINet, Name: "bulkhead"}, generation: 2}
	// Sets get their IDs here, since the library's own counter is a data race.
	t.refused = &nftables.Set{Table: t.table, Name: "refused", ID: 1, Dynamic: true, Size: maxDestinations, KeyType: opaqueKey(12)}
	t.labels = &nftables.Set{Table: t.table, Name: labelSet, ID: 2, KeyType: opaqueKey(8)}
	var err error
	t.conn, err = nftables.New(nftables.AsLasting(), nftables.WithSockOptions(func(c *netlink.Conn) error {
		t.socket = c
		// Without CapAcknowledge, an error repeats the whole message that caused it.
		return errors.Join(c.SetWriteBuffer(sendBuffer), c.SetReadBuffer(receiveBuffer), c.SetOption(netlink.CapAcknowledge, true))
	}))
	var labels map[netip.Addr]string
	if err == nil && adopted {
		if labels, err = t.readLabels(); err != nil {
			_ = t.socket.Close()
			return nil, fmt.Errorf("%w: its namespace has no table that this version made: %w", ErrForeign, err)
		}
		t.conn.DelTable(t.table)
	}
	if err == nil {
		if err = errors.Join(t.queueBase(tapIndex), t.queueLabels(labels, nil)); err == nil {
			err = t.exchange(t.conn.Flush)
		}
	}
	if err != nil {
		if t.socket != nil {
			_ = t.socket.Close()
		}
		return nil, fmt.Errorf("set up nftables, which needs the modules nf_tables, nft_log, nft_tproxy and nft_reject_inet: %w", err)
	}
	return t, nil
}

func (t *table) queueBase(tapIndex int) error {
	t.conn.AddTable(t.table)
	for _, name := range []string{countIPv6, countForged, countProtocol, countRefused} {
		t.conn.AddObj(&nftables.CounterObj{Table: t.table, Name: name})
	}
	if err := errors.Join(t.conn.AddSet(t.refused, nil), t.conn.AddSet(t.labels, nil)); err != nil {
		return err
	}
	chain := func(name string, hook *nftables.ChainHook) *nftables.Chain {
		c := &nftables.Chain{Table: t.table, Name: name}
		if hook != nil {
			c.Type, c.Hooknum, c.Priority = nftables.ChainTypeFilter, hook, nftables.ChainPriorityMangle
			c.Policy = new(nftables.ChainPolicyDrop)
		}
		return t.conn.AddChain(c)
	}
	t.policy = chain("policy", nil)
	deliver, refuse := chain("deliver", nil), chain("refuse", nil)
	prerouting, output := chain("prerouting", nftables.ChainHookPrerouting), chain("output", nftables.ChainHookOutput)
	chain("forward", nftables.ChainHookForward)

	guest := netip.MustParseAddr(GuestAddr).AsSlice()
	tap := binary.NativeEndian.AppendUint32(nil, uint32(tapIndex))
	drop, accept := verdict(expr.VerdictDrop, ""), verdict(expr.VerdictAccept, "")
	family, protocol := meta(expr.MetaKeyNFPROTO, reg), meta(expr.MetaKeyL4PROTO, reg)

	t.rule(prerouting, isNot(family, unix.NFPROTO_IPV4), count(countIPv6), drop)
	t.rule(prerouting, isNot(meta(expr.MetaKeyIIF, reg), tap...), count(countForged), drop)
	t.rule(prerouting, isNot(payload(expr.PayloadBaseLLHeader, 6, 6, reg), mac(GuestMAC)...), count(countForged), drop)
	t.rule(prerouting, isNot(payload(expr.PayloadBaseNetworkHeader, 12, 4, reg), guest...), count(countForged), drop)
	t.rule(prerouting, isNot(protocol, unix.IPPROTO_TCP), isNot(protocol, unix.IPPROTO_UDP), count(countProtocol),
		reject(unix.NFT_REJECT_ICMPX_UNREACH, unix.NFT_REJECT_ICMPX_ADMIN_PROHIBITED))
	t.rule(prerouting, verdict(expr.VerdictJump, "policy"))
	t.rule(prerouting, verdict(expr.VerdictGoto, "refuse"))

	t.rule(deliver, []expr.Any{
		&expr.Immediate{Register: reg, Data: binary.BigEndian.AppendUint16(nil, proxyPort)},
		&expr.TProxy{Family: unix.NFPROTO_IPV4, RegPort: reg},
	}, accept)
	t.rule(deliver, verdict(expr.VerdictGoto, "refuse"))

	// A full set ends its rule early, so that rule does nothing else.
	t.rule(refuse, []expr.Any{
		destinationAddr(reg), meta(expr.MetaKeyL4PROTO, reg+1), destinationPort(reg + 2),
		&expr.Dynset{SrcRegKey: reg, SetName: t.refused.Name, SetID: t.refused.ID, Exprs: []expr.Any{&expr.Counter{}}},
	})
	t.rule(refuse, count(countRefused))
	t.rule(refuse, is(protocol, unix.IPPROTO_TCP), reject(unix.NFT_REJECT_TCP_RST, 0))
	t.rule(refuse, reject(unix.NFT_REJECT_ICMPX_UNREACH, unix.NFT_REJECT_ICMPX_PORT_UNREACH))

	t.rule(output, is(family, unix.NFPROTO_IPV4), is(destinationAddr(reg), guest...), accept)
	return nil
}

// exchange runs f, which talks to the kernel. If f fails, it discards the
// answers that f left unread, which the next exchange would take for its own.
func (t *table) exchange(f func() error) error {
	_ = t.socket.SetReadDeadline(time.Now().Add(answerTimeout))
	err := f()
	if err == nil {
		return nil
	}
	if raw, rawErr := t.socket.SyscallConn(); rawErr == nil {
		_ = raw.Control(func(fd uintptr) { discard(int(fd)) })
	}
	return err
}

func (t *table) rule(c *nftables.Chain, parts ...[]expr.Any) {
	t.conn.AddRule(&nftables.Rule{Table: t.table, Chain: c, Exprs: slices.Concat(parts...)})
}

// opaqueKey is a set key that the kernel compares as a string of bytes.
func opaqueKey(size uint32) nftables.SetDatatype {
	key := nftables.TypeInteger
	key.Bytes = size
	return key
}

func meta(key expr.MetaKey, register uint32) expr.Any {
	return &expr.Meta{Key: key, Register: register}
}

func payload(base expr.PayloadBase, offset, size, register uint32) expr.Any {
	return &expr.Payload{Base: base, Offset: offset, Len: size, DestRegister: register}
}

func destinationAddr(register uint32) expr.Any {
	return payload(expr.PayloadBaseNetworkHeader, 16, 4, register)
}

func destinationPort(register uint32) expr.Any {
	return payload(expr.PayloadBaseTransportHeader, 2, 2, register)
}

func is(load expr.Any, value ...byte) []expr.Any {
	return []expr.Any{load, &expr.Cmp{Op: expr.CmpOpEq, Register: reg, Data: value}}
}

func isNot(load expr.Any, value ...byte) []expr.Any {
	return []expr.Any{load, &expr.Cmp{Op: expr.CmpOpNeq, Register: reg, Data: value}}
}

// count adds to a counter and rings the bell.
func count(name string) []expr.Any {
	return append([]expr.Any{&expr.Objref{Type: unix.NFT_OBJECT_COUNTER, Name: name}}, ring()...)
}

func verdict(kind expr.VerdictKind, chain string) []expr.Any {
	return []expr.Any{&expr.Verdict{Kind: kind, Chain: chain}}
}

func reject(kind uint32, code uint8) []expr.Any {
	return []expr.Any{&expr.Reject{Type: kind, Code: code}}
}
