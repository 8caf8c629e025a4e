package hostroute

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestTheKernelSaysWhichAddressesAreTheHosts(t *testing.T) {
	assert.True(t, IsHost(netip.MustParseAddr("127.0.0.1")))
	assert.False(t, IsHost(netip.MustParseAddr("203.0.113.77")))
}
