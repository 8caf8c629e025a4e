package policy

import (
	"net/netip"
	"sync"
)

// Class is the kind of place that an address leads to.
type Class string

// Every class but ClassPublic is closed unless a rule names it.
const (
	ClassPublic    Class = "public"
	ClassHost      Class = "host"
	ClassLoopback  Class = "loopback"
	ClassLinkLocal Class = "link-local"
	ClassMetadata  Class = "cloud metadata"
	ClassPrivate   Class = "private"
	ClassShared    Class = "carrier-grade NAT"
	ClassMulticast Class = "multicast"
	ClassReserved  Class = "reserved"
)

// SyntheticRange holds the addresses that guests are given for names. Programs that guard
// against request forgery refuse all that IANA lists as special, so it is an ordinary block:
// the one that the amateur radio network keeps unrouted, for tests. A real host in it is in
// some private network.
const SyntheticRange = "44.128.0.0/16"

type block struct {
	prefix netip.Prefix
	class  Class
}

// blocks follows IANA's special-purpose address registries. The first match
// decides, so a block comes before any that holds it.
var blocks = sync.OnceValue(func() (out []block) {
	add := func(class Class, prefixes ...string) {
		for _, p := range prefixes {
			out = append(out, block{netip.MustParsePrefix(p), class})
		}
	}
	// Clouds also serve credentials from private, shared and public ranges.
	add(ClassMetadata, "169.254.169.254/32", "169.254.170.2/32", "169.254.170.23/32", "100.100.100.200/32",
		"168.63.129.16/32", "192.0.0.192/32", "fd00:ec2::/32", "fd20:ce::254/128")
	add(ClassLoopback, "127.0.0.0/8", "::1/128")
	add(ClassLinkLocal, "169.254.0.0/16", "fe80::/10")
	add(ClassPrivate, "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")
	add(ClassShared, "100.64.0.0/10")
	add(ClassMulticast, "224.0.0.0/4", "ff00::/8")
	add(ClassReserved, "0.0.0.0/8", "192.0.0.0/24", "192.0.2.0/24", "192.88.99.0/24", "198.18.0.0/15",
		"198.51.100.0/24", "203.0.113.0/24", "240.0.0.0/4",
		SyntheticRange,
		"2001::/23", // holds Teredo, which like 6to4 tunnels to any IPv4 address
		"2002::/16", "2001:db8::/32", "3fff::/20")
	add(ClassPublic, "2000::/3")
	add(ClassReserved, "::/0") // holds IPv4-compatible, SIIT, local NAT64 and site-local addresses
	add(ClassPublic, "0.0.0.0/0")
	return out
})

// unwrap returns the IPv4 address that a mapped or NAT64 address stands for,
// and any other address without its zone.
func unwrap(a netip.Addr) netip.Addr {
	if b := a.As16(); a.Is6() && [12]byte(b[:12]) == [12]byte{0, 0x64, 0xff, 0x9b} {
		return netip.AddrFrom4([4]byte(b[12:]))
	}
	return a.Unmap().WithZone("")
}

func blockOf(a netip.Addr) block {
	for _, b := range blocks() {
		if b.prefix.Contains(a) {
			return b
		}
	}
	return block{class: ClassReserved}
}

// Destination is an address and port, classified.
type Destination struct {
	addr netip.Addr // unwrapped
	port uint16
	block
}

// Class returns the destination's class.
func (d Destination) Class() Class { return d.class }

// Classify classifies dst, however it is spelled. isHost says whether an
// address is the host's own: pass route.IsHost, or nil to leave that out.
func Classify(dst netip.AddrPort, isHost func(netip.Addr) bool) Destination {
	d := Destination{addr: unwrap(dst.Addr()), port: dst.Port()}
	d.block = blockOf(d.addr)
	if d.class != ClassLoopback && d.class != ClassMetadata && isHost != nil && d.addr.IsValid() && isHost(d.addr) {
		d.block = block{netip.PrefixFrom(d.addr, d.addr.BitLen()), ClassHost}
	}
	return d
}

// OrCluster has an address of the cluster count as the host's own, if it would otherwise be public. Its
// private ones are closed already, and stay open to a rule that names their range.
func OrCluster(isHost, isCluster func(netip.Addr) bool) func(netip.Addr) bool {
	return func(a netip.Addr) bool { return isHost(a) || blockOf(a).class == ClassPublic && isCluster(a) }
}
