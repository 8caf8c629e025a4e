package egress

import (
	"net"
	"net/netip"

	"github.com/bulkhead-vm/bulkhead/guest/protocol"
	"github.com/bulkhead-vm/bulkhead/netfilter"
)

// GuestMAC is the hardware address of every guest.
func GuestMAC() net.HardwareAddr {
	mac, _ := net.ParseMAC(netfilter.GuestMAC) // it is a constant
	return mac
}

// GuestNetwork is how every guest is set up, so that it can be done once, in the boot cache.
func GuestNetwork() *protocol.Network {
	router := netip.MustParseAddr(netfilter.GatewayAddr).As4()
	return &protocol.Network{
		Address: netip.MustParseAddr(netfilter.GuestAddr).As4(), PrefixBits: netfilter.PrefixBits,
		Gateway: router, Resolver: router,
	}
}

// TrustEnv returns the environment that makes common programs trust the file
// bundle in the guest. It should hold the authority's certificate, and for pass-through hosts the
// image's own roots.
func TrustEnv(bundle string) []string {
	env := []string{
		"SSL_CERT_FILE", // OpenSSL, Go, Python, Ruby, uv
		"CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS",
		"AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO", "DENO_CERT", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
	}
	for i := range env {
		env[i] += "=" + bundle
	}
	return env
}
