package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"sync"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"

	"github.com/bulkhead-vm/bulkhead/internal/sys/netns"
)

// containerNetworks make, once each, a namespace that is joined to the guest as a container
// engine would join it.
var containerNetworks = map[string]func() (*os.File, error){
	// As Docker's default network.
	"masqueraded": sync.OnceValues(func() (*os.File, error) { return behindBridge(17, true) }),
	// The same, but packets keep the container's address.
	"routed": sync.OnceValues(func() (*os.File, error) { return behindBridge(18, false) }),
	// On the guest's own link, with a hardware address and an IP address of its own.
	"macvlan": sync.OnceValues(onGuestLink),
}

// contained takes an action in a process on one of containerNetworks.
func contained(network string, args []string) (o outcome) {
	namespace, err := containerNetworks[network]()
	if err == nil {
		err = netns.Do(netns.Enter(namespace), func() error {
			out, err := exec.Command(os.Args[0], append([]string{"plain"}, args...)...).Output()
			return errors.Join(err, json.Unmarshal(out, &o))
		})
	}
	if err != nil {
		return outcome{Error: "no container: " + err.Error()}
	}
	return o
}

// newContainer has join make a link named "inner" in a new namespace, and configures that.
func newContainer(join func(netlink.NsFd) error, address string, router net.IP) (namespace *os.File, err error) {
	err = netns.Do(netns.EnterNew, func() (err error) {
		namespace, err = netns.Current()
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := join(netlink.NsFd(namespace.Fd())); err != nil {
		return nil, err
	}
	return namespace, netns.Do(netns.Enter(namespace), func() error {
		if err := raise("inner", address); err != nil {
			return err
		}
		return netlink.RouteAdd(&netlink.Route{Gw: router})
	})
}

func raise(name, address string) error {
	link, err := netlink.LinkByName(name)
	if err != nil {
		return err
	}
	parsed, err := netlink.ParseAddr(address)
	if err != nil {
		return err
	}
	return errors.Join(netlink.AddrAdd(link, parsed), netlink.LinkSetUp(link))
}

func behindBridge(subnet byte, masquerade bool) (*os.File, error) {
	bridge, router := &netlink.Bridge{LinkAttrs: netlink.NewLinkAttrs()}, net.IPv4(172, subnet, 0, 1)
	bridge.Name = fmt.Sprint("bridge", subnet)
	if err := netlink.LinkAdd(bridge); err != nil {
		return nil, fmt.Errorf("add a bridge, which needs the kernel that \"bulkhead setup\" builds: %w", err)
	}
	err := errors.Join(raise(bridge.Name, router.String()+"/16"), os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0))
	if err == nil && masquerade {
		err = masqueradeSubnet(subnet)
	}
	if err != nil {
		return nil, err
	}
	return newContainer(func(namespace netlink.NsFd) error {
		veth := &netlink.Veth{LinkAttrs: netlink.NewLinkAttrs(), PeerName: "inner", PeerNamespace: namespace}
		veth.Name, veth.MasterIndex, veth.Flags = fmt.Sprint("outer", subnet), bridge.Index, net.FlagUp
		return netlink.LinkAdd(veth)
	}, fmt.Sprintf("172.%d.0.2/16", subnet), router)
}

func masqueradeSubnet(subnet byte) error {
	var conn nftables.Conn
	table := conn.AddTable(&nftables.Table{Family: nftables.TableFamilyIPv4, Name: "nat"})
	chain := conn.AddChain(&nftables.Chain{
		Table: table, Name: "out", Type: nftables.ChainTypeNAT, Hooknum: nftables.ChainHookPostrouting, Priority: nftables.ChainPriorityNATSource,
	})
	const sourceOffset = 12
	conn.AddRule(&nftables.Rule{Table: table, Chain: chain, Exprs: []expr.Any{
		&expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: sourceOffset, Len: 2},
		&expr.Cmp{Op: expr.CmpOpEq, Register: 1, Data: []byte{172, subnet}},
		&expr.Masq{},
	}})
	return conn.Flush()
}

func onGuestLink() (*os.File, error) {
	parent, err := netlink.LinkByName("eth0")
	if err != nil {
		return nil, err
	}
	return newContainer(func(namespace netlink.NsFd) error {
		link := &netlink.Macvlan{LinkAttrs: netlink.NewLinkAttrs(), Mode: netlink.MACVLAN_MODE_BRIDGE}
		link.Name, link.ParentIndex, link.Namespace = "inner", parent.Attrs().Index, namespace
		return netlink.LinkAdd(link)
	}, "198.19.0.9/24", net.IPv4(198, 19, 0, 1))
}
